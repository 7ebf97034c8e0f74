"""A file for each kind of policy. base.py has the seam."""
