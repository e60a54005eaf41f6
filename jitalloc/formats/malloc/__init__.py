"""Traces of `malloc`: Memray, Valgrind, mtrace and the malloc lab."""

PAGE = 4096
"""The alignment of `valloc` and `pvalloc`."""
