"""`Allocator`: a policy driven one call at a time, and the views of its blocks."""
