"""Replace `diffusion_model.forward` with the family's forward pass, as the innermost DIFFUSION_MODEL wrapper."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from comfy.model_base import BaseModel
from comfy.patcher_extension import WrapperExecutor, WrappersMP

from ..comfy_compat.later_features import exit_memory_compiler
from ..comfy_compat.models import bind_forward_arguments
from ..comfy_compat.patches import get_hook_strengths
from ..comfy_compat.types import Options
from ..conditioning.model_config import find_model_config, get_model_config
from ..models import ARCHITECTURES
from ..models.common.linear import LinearExecutor
from ..models.common.runtime import Runtime
from ..models.common.seamless import check_seamless
from .checks import build_no_text_error, check_hooks
from .contract import get_contract_warnings
from .session import SESSION_KEY, WRAPPER_KEY


def wrap_apply_model(
    executor: WrapperExecutor,
    x: torch.Tensor,
    sigmas: torch.Tensor,
    c_concat: torch.Tensor | None,
    text: torch.Tensor | None,
    control: object,
    options: Options,
    **conds: Any,
) -> torch.Tensor:
    """Install the forward wrapper if the called model has a `ModelConfig`.

    A guider applies its first model's wrappers to all its models, so this also runs for built-in models.
    """
    base_model = executor.class_obj
    if config := find_model_config(options[SESSION_KEY].resolve_patcher(base_model, options)):
        if text is None:  # whether a conditioning is evaluated depends on the guider and the sampler
            raise build_no_text_error(config.sampling_config.variant.family)
        wrappers = options["wrappers"]
        innermost = wrappers.get(WrappersMP.DIFFUSION_MODEL, {}) | {WRAPPER_KEY: [partial(_run_forward, base_model)]}
        options = options | {"wrappers": wrappers | {WrappersMP.DIFFUSION_MODEL: innermost}}
    return executor(x, sigmas, c_concat, text, control, options, **conds)


@torch.compiler.disable(recursive=False)
def _run_forward(base_model: BaseModel, executor: WrapperExecutor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Run the family's forward pass. TorchCompileModel compiles it as a separate frame, with guards on all it reads."""
    prepared = _prepare_forward(base_model, executor.class_obj, args, kwargs)
    return prepared if isinstance(prepared, torch.Tensor) else _call_forward_pass(executor.class_obj, prepared)


def _call_forward_pass(diffusion_model: Any, forward_pass: Callable[[], torch.Tensor]) -> torch.Tensor:
    """Call `forward_pass`. Dynamo traces only frames that have a tensor or module argument, hence `diffusion_model`."""
    return forward_pass()


@torch.compiler.disable
def _prepare_forward(
    base_model: BaseModel, diffusion_model: Any, args: Any, kwargs: Any
) -> Callable[[], torch.Tensor] | torch.Tensor:
    """Return the forward pass as a callable, or its result if Parallel's workers computed it."""
    exit_memory_compiler()
    arguments = bind_forward_arguments(diffusion_model, args, kwargs)
    options = arguments["transformer_options"]
    session = options[SESSION_KEY]
    model = session.resolve_patcher(base_model, options)
    architecture = ARCHITECTURES[get_model_config(model).sampling_config.variant.family]
    check_hooks(options, architecture)
    for message in get_contract_warnings(arguments, model, architecture):
        session.warn_once(message)
    inputs = session.get_reader(model).read_inputs(arguments)
    check_seamless(inputs.condition, options)
    if session.remote_forward and (velocity := session.remote_forward(inputs, options)) is not None:
        return velocity
    run = session.get_or_start_run(model, options)
    runtime = Runtime(run, dict(options), LinearExecutor(run.adapters, get_hook_strengths(run.model)))
    forward_pass = run.runner.prepare_forward(inputs, runtime)
    runtime.options = dict(options)  # keys written only in the first step would trigger a recompile in the second
    return forward_pass
