"""From a PyTensor graph to a batched function."""
