"""What a job's live data is, what grows from step to step, and what differs between two jobs."""
