"""Encoding of prompts and references into CONDITIONING and the matching LATENT."""
