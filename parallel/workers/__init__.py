"""The worker processes, one per device: their pool, message protocol and request handlers."""
