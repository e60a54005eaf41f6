"""What users ask of a trace: simulate, explain, search, sweep and pictures."""
