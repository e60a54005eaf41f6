"""The text of an out-of-memory error as an input. Nothing here imports Numba."""
