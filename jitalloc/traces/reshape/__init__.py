"""Makes traces from traces, a chunk at a time. `Trace` and `Stream` offer these as methods."""
