"""Cropping an image for an edit, blending the edit back, and padding for outpainting. Independent of ComfyUI."""
