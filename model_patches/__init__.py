"""Model patches. Each is stored on a ModelPatcher clone or lasts for one call, and none modifies a ComfyUI class."""
