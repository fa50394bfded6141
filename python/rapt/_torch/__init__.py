"""PyTorch as a host of rapt: its tensors, its tracers and its autograd."""
