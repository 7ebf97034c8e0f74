"""The append-only history of evaluations, in memory and on disk."""
