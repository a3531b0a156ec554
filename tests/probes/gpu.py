"""Run this server's prompts on the fake GPU, and expose its counters."""

import gc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import wraps
from importlib import import_module
from unittest.mock import patch

import comfy.memory_management
import comfy.model_base
import comfy.model_management as memory
import comfy.model_patcher as patchers
import comfy.model_prefetch
import execution
import torch

from harness import fake_aimdo
from harness.fake_gpu import GPU_STATE, FakeCudaMode

from . import PROBES, get_pack_module, register_node

PASSES, CACHE_PATCHES = [], ExitStack()

fake_aimdo.install_fakes()


def wrap_attribute(owner, name):
    """Return a decorator that replaces `owner.name`. The decorated function receives the original first."""

    def replace_attribute(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))

    return replace_attribute


@wrap_attribute(execution.PromptExecutor, "__init__")
def _enter_fake_cuda_mode(init, *args, **kwargs):
    FakeCudaMode().__enter__()
    init(*args, **kwargs)


@wrap_attribute(memory, "supports_cast")
def _supports_cast(supports, device, dtype):
    return supports(device, dtype) and (GPU_STATE.casts_fp8 or dtype.itemsize > 1 or device.type == "cpu")


@wrap_attribute(comfy.model_base.BaseModel, "apply_model")
def _record_forward_pass(apply, *args, **kwargs):
    """Record the counters after each pass. It patches the class, since a model wrapper would disable the caches."""
    GPU_STATE.waits.clear()
    queue_count = len(comfy.model_prefetch.PREFETCH_QUEUES)
    result = apply(*args, **kwargs)
    unread = [len(queue) - 1 for queue in comfy.model_prefetch.PREFETCH_QUEUES[queue_count:]]
    PASSES.append({"cumulative": Counter(GPU_STATE.counts), "waits": GPU_STATE.waits[:], "left in queues": unread})
    return result


@register_node(("MODEL",), model="MODEL", change="STRING")
def ChangeTime(model, change):
    """Change the timestep that Qwen-Image's blocks receive, in one of two ways that third-party nodes do."""

    def scale_timesteps(run, x, timestep, *args, **kwargs):
        return run(x, timestep * torch.linspace(1, 0.5, len(x), device=x.device), *args, **kwargs)

    def halve_time_embedding(inputs, extra):
        return extra["original_block"](inputs | {"vec": inputs["vec"] / 2})

    model = model.clone()
    if change == "timesteps by row":
        model.add_wrapper_with_key("diffusion_model", change, scale_timesteps)
    else:
        model.set_model_patch_replace(halve_time_embedding, "dit", "double_block", 1)
    return (model,)


@register_node(("MODEL",), model="MODEL", device="STRING", dtype="STRING")
def SetPrefixCacheOptions(model, device, dtype):
    """Set the option that the built-in QwenImage21Cache sets, since ComfyUI 0.30 lacks that node."""
    model = model.clone()
    model.model_options["transformer_options"]["qwen_image21_cache"] = {"device": device, "dtype": dtype}
    return (model,)


@register_node(("MODEL",), model="MODEL")
def InChunks(model):
    """Sample as a single sequence-parallel rank with two chunks and no peers."""
    parallel = import_module(".runtime", get_pack_module("parallel").__name__)
    sessions, device = get_pack_module("model_patches.session"), model.load_device
    transport = import_module(".transport.threaded", get_pack_module("parallel").__name__).ThreadedTransport(
        0, device, {}, {}
    )
    resources = parallel.RankResources(transport, device, parallel.WorkerProgress())
    process_group = get_pack_module("parallel.planner").ProcessGroup(
        ranks=(0,), token_fractions=(1.0,), chunk_fractions=(0.5, 0.5)
    )
    resources.executors = [
        ThreadPoolExecutor(1, initializer=lambda: FakeCudaMode().__enter__()) for _ in process_group.chunk_fractions
    ]

    def sample_in_chunks(executor, *args, **kwargs):
        session = executor.class_obj.model_options["transformer_options"][sessions.SESSION_KEY]

        def forward(inputs, options):
            run = session.get_or_start_run(executor.class_obj.model_patcher, options)
            runtime = parallel.RankRuntime.from_run(run, dict(options), resources, process_group)
            runtime.is_single_rank = False
            return run.runner.prepare_forward(inputs, runtime)()

        session.remote_forward = forward
        return executor(*args, **kwargs)

    model = model.clone()
    model.add_wrapper_with_key("outer_sample", "in chunks", sample_in_chunks)
    return (model,)


@register_node(model="MODEL", disable_dynamic="BOOLEAN")
def ListTensorLocations(model, disable_dynamic):
    """Return the loaded model's tensor names, and those that are in RAM with no VRAM allocation."""
    model = model.clone(disable_dynamic=disable_dynamic)
    memory.load_models_gpu([model])
    diffusion_model = model.model.diffusion_model
    allocated_ids = {id(p) for layer in diffusion_model.modules() if hasattr(layer, "_v") for p in layer.parameters()}
    in_ram = [
        key for key, p in diffusion_model.state_dict(keep_vars=True).items() if p.is_cpu and id(p) not in allocated_ids
    ]
    names = {
        "parameters": list(dict(diffusion_model.named_parameters())),
        "state_dict": list(diffusion_model.state_dict()),
    }
    return {"ui": {"result": [names | {"in RAM": in_ram}]}}


def configure_gpu(dynamic, free_vram, vram_full=False, casts_fp8=True):
    memory.unload_all_models()
    gc.collect()
    comfy.memory_management.aimdo_enabled = dynamic
    patchers.CoreModelPatcher = patchers.ModelPatcherDynamic if dynamic else patchers.ModelPatcher
    memory.vram_state = memory.VRAMState.NO_VRAM if free_vram == 0 and not dynamic else memory.VRAMState.NORMAL_VRAM
    GPU_STATE.total_bytes = (
        int(max(GPU_STATE.used_bytes.values(), default=0) + memory.minimum_inference_memory()) + free_vram
    )
    GPU_STATE.vram_full, GPU_STATE.casts_fp8 = vram_full, casts_fp8
    read_counters()


def read_counters():
    snapshots = [Counter(), *(record.pop("cumulative") for record in PASSES)]
    passes = [record | dict(end - start) for record, start, end in zip(PASSES, snapshots, snapshots[1:], strict=False)]
    counters = {"passes": passes, "pinned weights": fake_aimdo.count_pinned_weights(), **GPU_STATE.counts}
    counters["races"], GPU_STATE.races = sorted(set(GPU_STATE.races)), []
    counters["rogues"], GPU_STATE.rogues = GPU_STATE.rogues, []
    PASSES.clear()
    GPU_STATE.counts.clear()
    return counters


def set_caches(on=True, upload_seconds=None):
    """Enable or disable the caches. `upload_seconds` overrides the measured upload time of one block's KV cache."""
    CACHE_PATCHES.close()
    if not on:
        CACHE_PATCHES.enter_context(
            patch.object(get_pack_module("cache.store").ResultCache, "_store_entry", lambda *_: None)
        )
    if upload_seconds is not None:
        CACHE_PATCHES.enter_context(
            patch.object(get_pack_module("comfy_compat.memory"), "measure_upload_seconds", lambda _: upload_seconds)
        )


def count_cached_references():
    """Return the number of cached reference prefixes in VRAM and in RAM. Text entries are below the size threshold."""
    entries = get_pack_module("cache.store").RESULT_CACHE._entries
    namespace = get_pack_module("models.qwen_image21.prefill").PREFIX_CACHE
    is_offloaded = [
        key.in_ram for key, entry in entries.items() if key.namespace == namespace and entry.nbytes > 1 << 18
    ]
    return [is_offloaded.count(False), is_offloaded.count(True)]


PROBES.update(
    configure_gpu=configure_gpu,
    read_counters=read_counters,
    set_caches=set_caches,
    count_cached_references=count_cached_references,
)
configure_gpu(dynamic=True, free_vram=64 << 30)
