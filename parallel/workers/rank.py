"""A worker's request handlers, dispatched on the request's type."""

import gc
import time
from collections import defaultdict
from functools import partial, singledispatchmethod
from pathlib import Path
from threading import Event

import torch
from comfy import model_management
from comfy.model_management import InterruptProcessingException
from comfy.model_patcher import ModelPatcher

from ...comfy_compat import memory
from ...kernels.attention_backends import deserialize_override
from ...loading.controlnet import get_controlnet_patcher
from ...lora.unmerged import unmerge_loras
from ...model_patches.controlnet import attach_controlnet
from ...model_patches.session import start_run
from ...models.common.runtime import SamplingRun
from ...utils.messages import capture_messages
from ..planner import DeviceSpeed, ProcessGroup
from ..runtime import RankResources, RankRuntime, WorkerProgress
from ..transport import distributed, shared_memory
from ..transport.base import Transport
from . import messages
from .measure import measure_device_speed
from .messages import Done, MemoryUsage
from .passes import PassReceiver, set_torch_settings
from .transfer import deserialize_model, deserialize_patches
from .weights import configure_shared_ram


class RankHandler:
    base_model: ModelPatcher
    patched_model: ModelPatcher
    unmerged_model: ModelPatcher
    model: ModelPatcher
    resources: RankResources

    def __init__(self, rank: int, world_size: int, cancelled: Event) -> None:
        self.rank, self.world_size, self.device = rank, world_size, model_management.get_torch_device()
        self.transport: Transport | None = None
        self.progress = WorkerProgress(cancelled=cancelled)
        # One run per group: its caches must exist on all of the group's ranks, or on none.
        self.runs: dict[ProcessGroup, SamplingRun] = {}
        self.pass_receivers: dict[tuple[int, ...], PassReceiver] = defaultdict(partial(PassReceiver, self.device))
        configure_shared_ram(world_size)

    @property
    def waiting(self) -> bool:
        return self.transport is not None and self.transport.waiting

    @singledispatchmethod
    def handle_request(self, request: object) -> object:
        raise TypeError(f"A worker has no handler for {type(request).__name__}.")

    @handle_request.register
    def _create_listener(self, request: messages.Listen) -> str:
        self.listener = shared_memory.create_listener(
            request.directory, self.rank, self.world_size, request.key.encode()
        )
        return self.listener.address

    @handle_request.register
    def _connect_shared_memory(self, request: messages.ConnectSharedMemory) -> str:
        key = request.key.encode()
        return self._set_transport(
            shared_memory.connect_transport(self.listener, request.addresses, self.rank, key, self.device)
        )

    @handle_request.register
    def _init_distributed(self, request: messages.InitDistributed) -> str:
        return self._set_transport(
            distributed.connect_transport(request.store, self.rank, self.world_size, self.device, request.nccl)
        )

    def _set_transport(self, transport: Transport) -> str:
        self.transport, self.resources = transport, RankResources(transport, self.device, self.progress)
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type

    @handle_request.register
    def _load_model(self, request: messages.LoadModel) -> MemoryUsage:
        # Drop the references first, because unloading would copy the weights to RAM.
        self.base_model = self.patched_model = self.unmerged_model = self.model = None
        gc.collect()
        model_management.unload_all_models()
        self.model = self.base_model = deserialize_model(request)
        return MemoryUsage(0)

    @handle_request.register
    def _measure_speed(self, _: messages.MeasureSpeed) -> DeviceSpeed:
        return measure_device_speed(self.base_model, self.resources.transport, self.world_size)

    @handle_request.register
    def _apply_patches(self, request: messages.ApplyPatches) -> Done:
        self.patched_model = deserialize_patches(self.base_model, request)
        self.unmerged_model = unmerge_loras(self.patched_model)
        return Done()

    @handle_request.register
    def _begin_run(self, request: messages.BeginRun) -> MemoryUsage:
        self.job, self.model = request.job, self.unmerged_model
        for file in dict.fromkeys(control.file for control in self.job.controls if control.steps):
            self.model = attach_controlnet(
                self.model, file, get_controlnet_patcher(self.model, request.files.get(file, Path(file)))
            )
        memory.load_to_device(self.model, request.working_memory[self.rank])
        self.model.pre_run()
        return self._get_memory_usage()

    @handle_request.register
    def _run_step(self, request: messages.RunStep) -> messages.StepResult | Done:
        transport, start = self.resources.transport, time.perf_counter()
        transport.bytes_sent, transport.seconds_waited = 0, 0.0
        set_torch_settings(request.torch_settings)
        try:
            with capture_messages() as log_messages:
                velocities = [self._run_forward(request.group, forward_pass) for forward_pass in request.passes]
        except InterruptProcessingException:
            return Done()
        statistics = messages.StepStatistics(
            time.perf_counter() - start, transport.seconds_waited, transport.bytes_sent
        )
        return messages.StepResult(velocities if self.rank == request.group.ranks[0] else [], log_messages, statistics)

    def _run_forward(self, group: ProcessGroup, forward_pass: messages.ForwardPass) -> torch.Tensor:
        options = deserialize_override(forward_pass.options)
        if group not in self.runs:
            self.runs[group] = start_run(self.job, self.model, options)
        run, inputs = self.runs[group], self.pass_receivers[group.ranks].deserialize_pass(forward_pass)
        return run.runner.prepare_forward(inputs, RankRuntime.from_run(run, options, self.resources, group))()

    @handle_request.register
    def _end_run(self, _: messages.EndRun) -> Done:
        while self.runs:
            self.runs.popitem()[1].cleanup.close()
        self.pass_receivers.clear()
        self.model.cleanup()
        model_management.soft_empty_cache()
        return Done()

    @handle_request.register
    def _free_memory(self, request: messages.FreeMemory) -> MemoryUsage:
        if byte_count := request.byte_counts[self.rank]:
            memory.evict_bytes(self.device, byte_count)
        return self._get_memory_usage()

    def _get_memory_usage(self) -> MemoryUsage:
        return MemoryUsage(
            sum(patcher.loaded_size() for patcher in (self.model, *self.model.get_nested_additional_models()))
        )
