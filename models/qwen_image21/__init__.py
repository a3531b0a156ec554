"""Qwen-Image 2.1. Its transformer and VAE are built here, so that they run on any release of ComfyUI."""
