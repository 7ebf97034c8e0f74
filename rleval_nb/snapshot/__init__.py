"""Weights and statistics from one instant: taking them, and their files."""
