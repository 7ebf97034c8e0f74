"""A file for each kind of normaliser. base.py has the seam."""
