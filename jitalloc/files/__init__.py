"""Bytes in and out: sources, compression, atomic writing, JSON and pickle."""
