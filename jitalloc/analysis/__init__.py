"""Replays, and the answers built on them: explain, capacity search, tune, sweep and pictures."""
