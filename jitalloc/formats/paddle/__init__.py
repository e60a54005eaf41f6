"""The logs of Paddle's allocators."""
