"""The only places that use private parts of torch, TorchRL, Gymnasium and VMAS."""
