"""A memory-budgeted cache for results that are reused across prompts, and its cache keys."""
