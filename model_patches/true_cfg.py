"""How `TrueCFG` interacts with ComfyUI's guiders."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from comfy.samplers import CFGGuider

from ..comfy_compat.sampling import CFG_FUNCTION, overrides_predict_noise
from ..comfy_compat.types import Options
from ..core.guidance import TrueCFG
from ..utils.messages import log_warning


def get_effective_cfg_scale(model_options: Options, scale: float, sigmas: torch.Tensor) -> float:
    """Return `scale`, or 1 if true CFG is off at `sigmas`. At 1, ComfyUI skips the negative branch."""
    cfg_function = model_options.get(CFG_FUNCTION)
    return 1.0 if isinstance(cfg_function, TrueCFG) and not cfg_function.rule.is_enabled(scale, sigmas) else scale


@contextmanager
def check_guider(guider: CFGGuider) -> Iterator[None]:
    """Warn on exit if `guider` computes CFG itself and bypassed `TrueCFG`, fully or in part."""
    cfg_function, name = guider.model_options.get(CFG_FUNCTION), type(guider).__name__.removeprefix("Guider_")
    initial_call_count = getattr(cfg_function, "call_count", None)
    yield
    if not isinstance(cfg_function, TrueCFG) or not overrides_predict_noise(guider) or cfg_function.rule.is_plain:
        return
    if hasattr(guider, "cfg2"):
        log_warning(
            f"The {name} guider gives only one of its two scales to Plumbline True CFG. The other is plain CFG."
        )
    elif cfg_function.call_count == initial_call_count and guider.cfg != 1:
        log_warning(
            f"The {name} guider combines the prompts itself, so Plumbline True CFG's rescale and cap were not used."
        )
