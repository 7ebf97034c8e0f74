"""Plays the episodes of one snapshot. Knows nothing of threads or display."""
