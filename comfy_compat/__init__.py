"""Code that depends on ComfyUI's version or on its private names."""
