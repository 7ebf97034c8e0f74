"""The fast path: raw Gymnasium envs in lockstep, with NumPy in place of tensordict traffic."""
