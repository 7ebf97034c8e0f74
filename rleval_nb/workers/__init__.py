"""Where rollouts run: a thread, processes or Ray actors. Transport only."""
