"""PyTorch's CUDA caching allocator, from 2.0 to 2.14."""

from jitalloc.policies.torch_caching.conf import TorchCaching

__all__ = ["TorchCaching"]
