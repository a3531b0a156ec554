"""Qwen-Image, and Qwen-Image-Edit in its first, 2509 and 2511 releases."""
