"""Records traces from running PyTorch code. No other package imports PyTorch."""
