"""A file for each check. base.py has the seam."""
