"""The dry run: CUDA code runs on PyTorch's meta device, and each storage's life is logged.

`run.py` and `script.py` are the ways in. They import the modules that need PyTorch on first use.
"""
