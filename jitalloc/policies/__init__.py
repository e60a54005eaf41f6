"""One file for each allocator, each a few decisions on top of the shared engine."""
