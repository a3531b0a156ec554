"""Plumbline: Qwen-Image and Z-Image nodes for ComfyUI that match the official pipelines."""

__version__ = "0.3.0"

WEB_DIRECTORY = "web"


def comfy_entrypoint() -> object:
    from .nodes import PlumblineExtension  # deferred, so that the package imports without ComfyUI

    return PlumblineExtension()
