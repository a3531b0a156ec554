"""The proxy MODEL. Sampling runs in ComfyUI's process as usual, and only forward passes are sent to the workers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import comfy.model_management
import torch
from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from comfy.samplers import CFGGuider

from ..comfy_compat.sampling import UNCOND_MODEL_ATTRIBUTE, estimate_working_bytes, overrides_predict_noise
from ..comfy_compat.types import Branches, Options
from ..model_patches.attach import DEVICE_WRAPPER_KEY, get_sampling_config
from ..model_patches.session import SESSION_KEY, SamplingSession
from ..model_patches.true_cfg import TrueCFG
from ..model_patches.wrappers import sample_with_unmerged_loras
from ..models.common.inputs import ForwardInputs
from ..models.common.job import SamplingJob
from ..sampling.tiling.run import WAVE_SAMPLER, TileRun
from ..utils.messages import log_info, log_warning
from . import remote_model, residency
from .devices import (
    WORKER_DEVICE_TYPES,
    count_usable_gpus,
    format_single_device_message,
    get_device_labels,
    is_auto,
    join_names,
    parse_devices,
    select_transport,
)
from .dispatch import Dispatcher
from .multi_node.cluster import Cluster
from .multi_node.partition import NodeProfile
from .multi_node.remote_node import RemoteNode, RequiredFiles
from .options import find_unsupported_options
from .planner import Plan, describe_plan
from .shape import ModelShape
from .tiles import sample_concurrently, select_tile_concurrency
from .workers.transfer import can_serialize_patches, get_file_signatures, serialize_model

PARALLEL_WRAPPER_KEY = "plumbline_parallel"


@dataclass(frozen=True)
class ParallelSettings:
    devices: tuple[str, ...]
    split: str
    transport: str
    use_remote_nodes: bool = False  # they may join after Plumbline Parallel has executed, so each run lists them

    def list_remote_nodes(self) -> list[RemoteNode]:
        return residency.pool_manager.node_registry.list_nodes() if self.use_remote_nodes else []

    def is_single_device(self, model: ModelPatcher) -> bool:
        """Return True if ComfyUI's device is the only local one."""
        return self.devices == (str(model.load_device),)


def parallelize_model(
    model: ModelPatcher, devices: str = "auto", split: str = "auto", transport: str = "auto"
) -> ModelPatcher:
    get_sampling_config(model)
    selected_devices = parse_devices(devices, model.load_device, count_usable_gpus(model.load_device))
    use_remote_nodes = is_auto(devices) and model.load_device.type in WORKER_DEVICE_TYPES
    settings = ParallelSettings(
        selected_devices,
        split,
        select_transport(selected_devices) if transport == "auto" else transport,
        use_remote_nodes,
    )
    if (nodes := settings.list_remote_nodes()) or not settings.is_single_device(model):
        log_info(
            f"Ready to sample on {join_names([*get_device_labels(selected_devices), *(node.name for node in nodes)])}."
        )
    else:
        log_info(format_single_device_message(model.load_device))
    return attach_parallel_settings(model, settings)


def attach_parallel_settings(model: ModelPatcher, settings: ParallelSettings) -> ModelPatcher:
    """Return a clone of `model` with `settings`. They are not validated, so a self-check can put 2 workers on 1 GPU."""
    model = model.clone()
    model.wrappers[WrappersMP.OUTER_SAMPLE][DEVICE_WRAPPER_KEY] = [partial(_wrap_outer_sample, settings)]
    model.set_attachments(WAVE_SAMPLER, partial(_sample_wave, settings))
    return model


def _wrap_outer_sample(
    settings: ParallelSettings, executor: WrapperExecutor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    guider = executor.class_obj
    session = guider.model_options["transformer_options"][SESSION_KEY]
    with ExitStack() as stack:
        if _has_multiple_devices(settings, guider) and not _warn_if_unsupported(_find_unsupported_features(guider)):
            proxy = _ModelProxy(settings, guider, session)
            if proxy.should_use_workers(guider):
                proxy.attach_wrappers(guider, stack)
        return sample_with_unmerged_loras(executor, *args, **kwargs)


def _sample_wave(
    settings: ParallelSettings, executor: WrapperExecutor, runs: Sequence[TileRun]
) -> Iterator[torch.Tensor]:
    """Sample the tiles in `runs` concurrently, or one by one if third-party code may hold state between steps."""
    guider, count = executor.class_obj, 1
    has_third_party_code = remote_model.has_third_party_code(guider.model_options, TrueCFG)
    if _has_multiple_devices(settings, guider) and not (
        has_third_party_code or any(_find_unsupported_features(guider))
    ):
        proxy = _ModelProxy(settings, guider, SamplingSession(runs[0].job))
        if proxy.node_profiles or not settings.is_single_device(guider.model_patcher):
            count = select_tile_concurrency(partial(proxy.plan_step, guider), len(runs), proxy.cluster.devices)
    for start in range(0, len(runs), count):
        yield from sample_concurrently(executor, runs[start : start + count])


def _has_multiple_devices(settings: ParallelSettings, guider: CFGGuider) -> bool:
    return not settings.is_single_device(guider.model_patcher) or bool(settings.list_remote_nodes())


def _get_node_profiles(
    nodes: Sequence[RemoteNode], guider: CFGGuider, job: SamplingJob
) -> dict[RemoteNode, NodeProfile]:
    """Return the profiles of those `nodes` that have loaded the files of `job`."""
    if not nodes:
        return {}
    if remote_model.has_builtin_controlnet(guider.conds):
        log_info(
            "Remote machines are not used, since a built-in ControlNet's output is too large. Use Plumbline ControlNet."
        )
        return {}
    controls = {control.file: get_file_signatures(Path(control.file)) for control in job.controls if control.steps}
    required_files = RequiredFiles(serialize_model(guider.model_patcher), controls)
    return {node: profile for node in nodes if (profile := node.request_profile(required_files))}


def _find_unsupported_features(guider: CFGGuider) -> Iterator[str]:
    yield from remote_model.find_local_code_in_model(guider.model_patcher)
    yield from find_unsupported_options(guider.model_options["transformer_options"])
    yield from chain(*map(remote_model.find_local_code_in_cond, chain(*guider.conds.values())))
    if not can_serialize_patches(guider.model_patcher):
        yield "a third-party LoRA type"
    if getattr(guider, UNCOND_MODEL_ATTRIBUTE, None) is not None:
        yield "a guider's second model"


def _warn_if_unsupported(features: Iterable[str]) -> bool:
    if unique_features := list(dict.fromkeys(features)):
        log_warning(
            "Sampling on one device, since Plumbline Parallel cannot send this to its workers: "
            f"{'; '.join(unique_features)}."
        )
    return bool(unique_features)


class _ModelProxy:
    """Redirects the forward passes of one run to the workers."""

    dispatcher: Dispatcher

    def __init__(self, settings: ParallelSettings, guider: CFGGuider, session: SamplingSession) -> None:
        self.settings, self.model, self.session = settings, guider.model_patcher, session
        self.comfyui_rank = (
            settings.devices.index(comfyui_device)
            if (comfyui_device := str(self.model.load_device)) in settings.devices
            else None
        )
        self.model_shape = ModelShape(self.model)
        self.node_profiles = _get_node_profiles(settings.list_remote_nodes(), guider, session.job)
        self.load_locally: Callable[[], object] | None = None
        self.worker_stack = ExitStack()  # closing it ends the run on the workers

    @cached_property
    def cluster(self) -> Cluster:
        """The run's cluster. The first access may start the workers, to measure their speeds."""
        devices, bytes_per_element = self.settings.devices, self.model_shape.estimate_transfer_bytes(self.session.job)
        speeds = residency.get_device_speeds(self.model, self.model_shape.label, devices, self.settings.transport)
        return Cluster(devices, speeds, self.settings.split, self.comfyui_rank, self.node_profiles, bytes_per_element)

    def _count_branches(self, guider: CFGGuider) -> int:
        return len(self.session.job.branches) if guider.cfg != 1 or overrides_predict_noise(guider) else 1

    def plan_step(self, guider: CFGGuider, tile_count: int = 1) -> Plan:
        job, branch_count = self.session.job, tile_count * self._count_branches(guider)
        workload = max(map(self.model_shape.get_workload, chain(*job.branches.values())))
        return self.cluster.plan_step(workload, branch_count * len(job.geometry.batch_indices), branch_count)

    def should_use_workers(self, guider: CFGGuider) -> bool:
        """Return False if the best plan uses only ComfyUI's device, where workers would just cost time and memory."""
        geometry = self.session.job.geometry
        # A single remaining tile also uses the workers, because they have the model loaded.
        tile_count = 2 if geometry.parent and self.node_profiles else 1
        batch_size = tile_count * self._count_branches(guider) * len(geometry.batch_indices)
        if self.settings.is_single_device(self.model) and not (self.node_profiles and batch_size > 1):
            if self.node_profiles:
                log_info("Remote machines are not used, since they help only with a batch, CFG or tiles.")
            return False
        if (plan := self.plan_step(guider, tile_count)).ranks != [self.comfyui_rank]:
            return True
        for line in describe_plan(plan, self._count_branches(guider), self.cluster.devices):
            log_info(line)
        residency.release_if_unused()
        return False

    def attach_wrappers(self, guider: CFGGuider, stack: ExitStack) -> None:
        options = guider.model_options["transformer_options"]
        if "torch.compile" in remote_model.get_forward_wrapper_keys(guider.model_options):
            log_warning("Plumbline Parallel's workers run the model uncompiled.")
        options["wrappers"].setdefault(WrappersMP.PREPARE_SAMPLING, {})[PARALLEL_WRAPPER_KEY] = [
            self.wrap_prepare_sampling
        ]
        options["wrappers"].setdefault(WrappersMP.CALC_COND_BATCH, {})[PARALLEL_WRAPPER_KEY] = [
            self.wrap_calc_cond_batch
        ]
        self.session.remote_forward = self.forward
        stack.callback(self._break_cycles)
        stack.enter_context(self.worker_stack)

    def _break_cycles(self) -> None:
        """Break reference cycles: if a loaded patcher is collected with its parent, ComfyUI can never unload it."""
        self.session.remote_forward = None
        self.load_locally = None

    def wrap_prepare_sampling(
        self, executor: WrapperExecutor, model: ModelPatcher, shape: Sequence[int], conds: Branches, **kwargs: Any
    ) -> tuple[BaseModel, Branches, list[ModelPatcher]]:
        """Load the model on the workers. In this process, apply only its object patches, which the sampler reads."""
        self.load_locally = partial(executor, model, shape, conds, **kwargs)
        auxiliary_models, auxiliary_bytes = remote_model.get_auxiliary_models(model, conds)
        activation_bytes = estimate_working_bytes(model, shape, conds)
        devices, transport = self.settings.devices, self.settings.transport
        reserved = [activation_bytes + auxiliary_bytes * (rank == self.comfyui_rank) for rank in range(len(devices))]
        job = self.session.job
        self.worker_stack.enter_context(self.cluster.open_remote_runs(job, self.model, activation_bytes))
        self.cluster.attach_pool(
            self.worker_stack.enter_context(residency.open_run(job, self.model, devices, transport, reserved))
        )
        self.dispatcher = Dispatcher(job, self.cluster, self.model_shape)
        if auxiliary_models:
            comfy.model_management.load_models_gpu(list(auxiliary_models))
        self.worker_stack.enter_context(remote_model.force_cond_batching(model, shape, conds))
        model.unpatch_model(unpatch_weights=False)
        self.worker_stack.callback(model.unpatch_model, unpatch_weights=False)
        return model.patch_model(load_weights=False), conds, auxiliary_models

    def wrap_calc_cond_batch(self, executor: WrapperExecutor, *args: Any) -> list[torch.Tensor]:
        return self.dispatcher.wrap_calc_cond_batch(executor, *args) if self.session.remote_forward else executor(*args)

    @torch.compiler.disable
    def forward(self, inputs: ForwardInputs, options: Options) -> torch.Tensor | None:
        if not _warn_if_unsupported(find_unsupported_options(options)):  # some guidance nodes add patches for one pass
            return self.dispatcher.forward(inputs, options)
        self.dispatcher.flush()
        self.session.remote_forward = None
        self.worker_stack.close()
        assert self.load_locally is not None
        self.load_locally()
        return None
