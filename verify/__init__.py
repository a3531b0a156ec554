"""Tiny models, the reference pipelines and the self-checks, for the tests, the demo and Plumbline Verify."""
