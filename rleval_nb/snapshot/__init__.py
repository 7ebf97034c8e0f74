"""Copies of weights and normaliser statistics, taken at one instant."""
