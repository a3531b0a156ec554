"""The interface that each model family implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from typing import Any

import torch
from comfy.latent_formats import LatentFormat
from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE

from ..comfy_compat.models import ComfyModelConfig
from ..core.file_names import Confidence, Evidence, NameRule
from ..core.variants import Family, Variant
from ..utils.checkpoint import Checkpoint
from .common.controlnet import ControlNet
from .common.inputs import Condition
from .common.layout import TokenLayout
from .common.runtime import ModelRunner
from .common.tiny import Components


class Architecture(ABC):
    family: Family
    variants: Sequence[Variant]
    builtin_module: str = ""  # the comfy.ldm package of the built-in model whose forward pass is replaced
    default_variant: str | None = None  # used when a file has no evidence of another variant
    file_name_rules: Sequence[NameRule] = ()  # map a file name to a variant and schedule
    block_layer_pattern: str | None = None  # regex for the prefix of each block layer's key in a kohya LoRA
    supported_patches: frozenset[str] = frozenset()  # model patches, options and built-in "control" that it applies
    replaceable_block_type: str | None = None  # the block type in `patches_replace`, if that is supported
    token_layer_pattern = r"\.(attn|img_mlp|txt_mlp)\."  # regex for the block layers that process tokens independently
    controlnet_classes: Sequence[type[ControlNet]] = ()

    # The diffusion model has the checkpoint's keys. Plumbline, a built-in loader or ComfyUI-GGUF may have built it.
    build_runner: Callable[[Any], ModelRunner]  # takes the diffusion model
    build_layout: Callable[[Condition, torch.Tensor], TokenLayout]  # the tensor is the latent; reads only shapes

    @abstractmethod
    def matches_checkpoint(self, checkpoint: Checkpoint) -> bool:
        """Return True if `checkpoint` is this family's transformer. Must read only keys and shapes."""

    def matches_unet_config(self, unet_config: dict[str, Any]) -> bool:
        """Return True if a model that another loader built from `unet_config` belongs to this family."""
        return False

    @abstractmethod
    def matches_vae(self, checkpoint: Checkpoint) -> bool: ...

    def find_controlnet_class(self, checkpoint: Checkpoint) -> type[ControlNet] | None:
        return next((cls for cls in self.controlnet_classes if cls.matches_checkpoint(checkpoint)), None)

    def find_variant_evidence(self, checkpoint: Checkpoint) -> Iterator[Evidence]:
        """Yield the evidence about the variant in a transformer checkpoint's tensors and config."""
        for variant in self.variants:
            if variant.marker in checkpoint.tensors:
                yield Evidence(Confidence.STORED, frozenset([variant.name]), "its marker tensor")

    def convert_state_dict(self, checkpoint: Checkpoint) -> Checkpoint:
        """Return `checkpoint` with the keys that the diffusion model expects."""
        return checkpoint

    @abstractmethod
    def build_config(self, checkpoint: Checkpoint, variant: Variant) -> ComfyModelConfig:
        """Build the model config from tensor shapes, so that tiny and full-size models load through the same code."""

    def prepare_modules(self, diffusion_model: Any, checkpoint: Checkpoint) -> None:  # noqa: B027
        """Adjust `diffusion_model` before the weights of `checkpoint` are loaded into it."""

    def finalize_model(self, model: ModelPatcher) -> None:  # noqa: B027
        """Adjust `model` after its weights are loaded."""

    @abstractmethod
    def load_vae(self, checkpoint: Checkpoint, dtype: torch.dtype | None) -> tuple[VAE, LatentFormat]: ...

    @abstractmethod
    def get_text_width(self, diffusion_model: Any) -> int: ...

    def get_width_and_depth(self, diffusion_model: Any) -> tuple[int, int]:
        """Return the hidden size and the number of blocks."""
        return diffusion_model.img_in.out_features, len(diffusion_model.transformer_blocks)

    def build_tiny_components(self, variant: Variant, tokenizer: Any, heads: int, depth: int) -> Components:
        """Build a tiny pipeline's components with the family's tiny.py.

        That module is imported lazily: it imports transformers' models, which ComfyUI's startup does not.
        """
        return import_module("..tiny", type(self).__module__).build_components(variant, tokenizer, heads, depth)
