"""Asynchronous tensor transports between workers."""
