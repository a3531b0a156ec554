"""A stub of ComfyUI-GGUF's loader node, with the names that Plumbline relies on."""

import comfy.sd
import folder_paths

from .loader import read_gguf
from .ops import StubOperations


class UnetLoaderGGUF:
    def load_unet(self, unet_name, dequant_dtype=None, patch_dtype=None, patch_on_device=None):
        tensors = read_gguf(folder_paths.get_full_path("unet", unet_name))
        return (comfy.sd.load_diffusion_model_state_dict(tensors, {"custom_operations": StubOperations}),)
