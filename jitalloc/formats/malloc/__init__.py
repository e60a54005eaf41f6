"""Traces of `malloc`: Memray, Valgrind, mtrace and the malloc lab."""
