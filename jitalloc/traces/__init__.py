"""Traces: their columns, origin and stacks, their transforms, and generated workloads."""
