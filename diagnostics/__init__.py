"""Checks that read the prompt graph. They only warn."""
