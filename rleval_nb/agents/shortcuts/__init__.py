"""Stock modules and policies reduced to the arithmetic that the action needs."""
