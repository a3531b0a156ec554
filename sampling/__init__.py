"""Schedule, sample and decode, as plain functions."""
