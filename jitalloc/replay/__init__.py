"""The Question that a call asks, and the runs that answer it."""
