"""Loading of a transformer checkpoint as a MODEL."""

from pathlib import Path

from comfy.latent_formats import LatentFormat
from comfy.model_patcher import ModelPatcher

from ..comfy_compat.files import make_checkpoint_writable
from ..comfy_compat.models import Precision, build_model, create_patcher, set_reload_function
from ..comfy_compat.quantization import convert_legacy_quantization, find_quantized_layers
from ..core.variants import Variant
from ..models import ARCHITECTURES
from ..utils.checkpoint import Checkpoint
from .checkpoint import read_checkpoint
from .detection.components import MODEL, require_component
from .precision import choose_precision
from .saving import MARKER_PREFIX
from .split import extract_component
from .state_dict import load_weights, reject_unsupported_quantization


def _extract_transformer(file: Checkpoint) -> Checkpoint:
    checkpoint = extract_component(file, MODEL).rename_keys(lambda key: None if key.startswith(MARKER_PREFIX) else key)
    reject_unsupported_quantization(checkpoint)
    require_component(checkpoint, MODEL)
    return convert_legacy_quantization(checkpoint)


def load_transformer(
    path: Path,
    variant: Variant,
    dtype: str | Precision,
    latent_format: LatentFormat | None = None,
    disable_dynamic: bool = False,
    fp8_matmuls: bool = False,
    file: Checkpoint | None = None,
) -> ModelPatcher:
    """Load a MODEL without a sampling config. `file` is the checkpoint at `path`, if it was already read."""
    architecture, checkpoint = ARCHITECTURES[variant.family], _extract_transformer(file or read_checkpoint(path))
    checkpoint = architecture.convert_state_dict(
        make_checkpoint_writable(checkpoint) if disable_dynamic else checkpoint
    )
    config = architecture.build_config(checkpoint, variant)
    if isinstance(dtype, str):
        dtype = choose_precision(dtype, checkpoint, config.supported_inference_dtypes)
    if quantized := bool(find_quantized_layers(checkpoint)):
        dtype = dtype._replace(weights=dtype.compute)
    model = build_model(config, dtype, quantized, fp8_matmuls, latent_format)
    architecture.prepare_modules(model.diffusion_model, checkpoint)
    already_fp8 = dtype.weights.itemsize == 1 and any(t.dtype == dtype.weights for t in checkpoint.tensors.values())
    # An fp8 file's higher-precision tensors keep their dtype.
    load_weights(model.diffusion_model, checkpoint, None if already_fp8 else dtype.weights)
    patcher = create_patcher(model, path, dynamic=not disable_dynamic)
    architecture.finalize_model(patcher)
    set_reload_function(patcher, load_transformer, path, variant, dtype, latent_format)
    return patcher
