"""The official pipelines' behavior, as data and pure functions. Nothing here imports ComfyUI."""
