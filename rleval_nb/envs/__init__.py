"""A file for each kind of env. base.py has the seam."""
