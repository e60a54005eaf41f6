"""Transforms and summarises traces a chunk at a time, for the methods of `Trace` and `Stream`."""
