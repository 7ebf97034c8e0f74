"""What several kinds need to know of torch, TorchRL and Gymnasium, private parts included."""
