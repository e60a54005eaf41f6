"""Many replays, in parallel, into one table."""
