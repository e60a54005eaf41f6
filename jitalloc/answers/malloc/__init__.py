"""Answers about a process's malloc, in its own terms: arenas, tops and thresholds."""
