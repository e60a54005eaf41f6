"""Numba's plumbing: compile options, intrinsics, structs and the compile cache."""
