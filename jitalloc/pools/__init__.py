"""Planned memory: planners, tensor pools and swap."""
