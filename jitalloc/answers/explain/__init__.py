"""Why a job ran out of memory, or where its memory went at the peak."""
