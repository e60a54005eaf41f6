"""What the profilers of PyTorch and Paddle share: memory events in a Chrome trace."""
