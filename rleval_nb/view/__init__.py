"""Figures, the dashboard and the report. They read a run and never change its results."""
