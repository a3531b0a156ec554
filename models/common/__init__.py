"""Code shared by the forward passes of all model families."""
