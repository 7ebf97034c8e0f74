"""Stock modules as NumPy functions."""
