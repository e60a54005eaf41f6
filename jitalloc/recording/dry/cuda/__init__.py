"""What a CUDA build of PyTorch does and the meta device does not."""
