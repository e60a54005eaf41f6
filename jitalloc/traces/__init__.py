"""Traces: their columns, their file formats and generated workloads. They know no policy."""
