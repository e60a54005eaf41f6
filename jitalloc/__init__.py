"""Replay allocation traces through exact, compiled models of real allocators."""
