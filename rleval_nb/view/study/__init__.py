"""A study's tables, figures, page and live view."""
