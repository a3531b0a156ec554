"""Data parallelism across nodes (machines): remote GPUs compute whole batch elements of a step."""
