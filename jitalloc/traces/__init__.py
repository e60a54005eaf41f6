"""Traces: their columns, their file formats and generated workloads. Nothing here knows a policy."""
