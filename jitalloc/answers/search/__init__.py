"""Searches over replays: the least capacity, and the best settings."""
