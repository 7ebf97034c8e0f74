"""What ``tick`` reads from the training loop: its finished episodes and its scalars."""
