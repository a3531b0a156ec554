"""The workload of a model, derived from its modules independently of its family."""

from collections import Counter
from typing import Any

from comfy.model_patcher import ModelPatcher
from torch import nn

from ..comfy_compat.layers import uses_dynamic_input_scale
from ..comfy_compat.models import get_diffusion_model, get_precision
from ..loading.gguf import get_gguf_format
from ..loading.precision import get_dtype_name
from ..model_patches.attach import get_sampling_config
from ..models.common.job import SamplingJob
from ..models.common.layout import TokenLayout
from .planner import StepWorkload


def get_representative_layer(model: ModelPatcher) -> Any:
    """Return a square linear layer from the middle: mixed-precision files leave the outer blocks unquantized."""
    linears = list_linear_layers(model)
    ((width, _),) = Counter(layer.in_features for layer in linears).most_common(1)
    square = [layer for layer in linears if layer.in_features == layer.out_features == width]
    return square[len(square) // 2]


class ModelShape:
    def __init__(self, model: ModelPatcher) -> None:
        layer = get_representative_layer(model)
        precision = get_precision(model)
        family = get_sampling_config(model).variant.family
        weight_format = (
            getattr(layer, "quant_format", None) or get_gguf_format(layer) or get_dtype_name(layer.weight.dtype)
        )
        weight_format += " without input scales" * uses_dynamic_input_scale(layer)
        self.label = f"{family.name}, {layer.in_features} wide, {weight_format} in {get_dtype_name(precision.compute)}"
        self.base_workload = StepWorkload(
            token_count=0,
            key_count=0,
            width=layer.in_features,
            depth=sum(
                len(child) for child in get_diffusion_model(model).children() if isinstance(child, nn.ModuleList)
            ),
            itemsize=precision.compute.itemsize,
            weight_bytes=model.model_size(),
        )

    def get_workload(self, layout: TokenLayout) -> StepWorkload:
        """Return the workload of `layout`. Text tokens are excluded, so that the plan does not depend on the prompt."""
        image_spans = [span for span in layout.spans if span.grid]
        token_count = sum(span.length for span in image_spans if span.start >= layout.prefix)
        return self.base_workload._replace(token_count=token_count, key_count=sum(span.length for span in image_spans))

    def estimate_transfer_bytes(self, job: SamplingJob) -> float:
        """Estimate the mean bytes per step for one batch element: its latent both ways, and its conditioning once."""
        family = job.geometry.family
        token_bytes = 4 * family.channels * family.patch_size**2
        layouts = (layout for branch in job.branches.values() for layout in branch)
        condition_bytes = max(
            sum(span.length * (token_bytes if span.grid else 4 * self.base_workload.width) for span in layout.spans)
            for layout in layouts
        )
        return 2 * token_bytes * job.geometry.token_count * job.geometry.frame_count + condition_bytes / max(
            1, len(job.timesteps) - 1
        )


def list_linear_layers(model: ModelPatcher) -> list[Any]:
    return [layer for layer in get_diffusion_model(model).modules() if hasattr(layer, "in_features")]
