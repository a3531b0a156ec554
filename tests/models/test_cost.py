"""Operation, call and memory counts of a sampling step. Timings are in benchmarks/."""

import subprocess
import sys
from collections import Counter

import comfy.utils
import pytest
import torch
from comfy_api.torch_helpers import set_torch_compile_wrapper
from comfy_extras.nodes_torch_compile import skip_torch_compile_dict
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from comfyui_plumbline.conditioning import encoders
from comfyui_plumbline.conditioning.encode import encode_conditioning
from comfyui_plumbline.conditioning.images import to_image_tensor
from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.loading.files import load_files
from comfyui_plumbline.loading.lora import load_lora
from comfyui_plumbline.loading.patch_model import patch_model
from comfyui_plumbline.loading.pipeline import load_pipeline
from comfyui_plumbline.model_patches.attach import get_sampling_config
from comfyui_plumbline.models.qwen_image import modulation
from comfyui_plumbline.sampling.sample import run_sampling
from comfyui_plumbline.verify.reference_pipeline import ImageJob, compute_max_error
from harness import files
from harness.loras import create_lora_factors, save_lora
from harness.server import PARITY_TOLERANCE, create_image

VARIANT_NAMES = ["qwen-image-edit-2511", "qwen-image-2.1", "z-image"]
SYNCHRONIZING_OPS = {"_local_scalar_dense", "item", "nonzero", "equal", "is_nonzero", "masked_select"}


def sample_tiny_model(components, model=None, prompt="a fox", size=Size(96, 64), steps=3, cfg=3, seed=0):  # noqa: B008
    variant = get_sampling_config(components.model).variant
    images = {1: to_image_tensor(create_image(90, 60))} if variant.max_references else {}
    conditioning = encode_conditioning(variant, components.clip, components.vae, prompt, "", size, images=images)
    return run_sampling(model or components.model, *conditioning, seed, steps, cfg)["samples"]


def count_calls(module):
    calls = []
    module.register_forward_hook(lambda *_: calls.append(1))
    return calls


class OperatorRecorder(TorchDispatchMode):
    """Counts the operators in the transformer's forward passes, and records the size of their largest output."""

    def __init__(self, transformer):
        super().__init__()
        self.counts, self.max_numel = Counter(), 0
        transformer.register_forward_pre_hook(lambda *_: self.__enter__() and None)
        transformer.register_forward_hook(lambda *_: self.__exit__(None, None, None))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.counts[operator.overloadpacket.__name__] += 1
        self.max_numel = max([self.max_numel, *(t.numel() for t in tree_leaves(result) if isinstance(t, torch.Tensor))])
        return result


@pytest.mark.parametrize("name", VARIANT_NAMES)
def test_forward_pass_has_no_device_sync_and_linear_memory(server, name):
    """A scalar read synchronizes the device. comfy_compat/test_fake_gpu.py counts the one sync before each pass."""
    components = load_pipeline(server.get_pipeline_directory(name), "fp32")
    recorder, side = OperatorRecorder(components.model.model.diffusion_model), 16 * 20
    sample_tiny_model(components, size=Size(side, side), steps=1, cfg=1)
    small_max_numel = recorder.max_numel
    sample_tiny_model(components, size=Size(2 * side, 5 * side), steps=1, cfg=1)
    assert recorder.counts["linear"] + recorder.counts["addmm"] + recorder.counts["mm"] > 0
    assert not recorder.counts.keys() & SYNCHRONIZING_OPS
    # The area is 10x larger, and reference sizes are rounded to a multiple.
    assert small_max_numel < recorder.max_numel <= 11 * small_max_numel


@pytest.mark.parametrize(
    ("name", "path", "calls"),
    [
        ("qwen-image-edit-2511", "transformer_blocks.1.txt_mod.1", 1),
        ("qwen-image-2.1", "txt_in.in_layer", 3),  # both branches share the text before the reference
        ("z-image", "context_refiner.0.feed_forward.w1", 2),
    ],
)
def test_step_invariant_layers_run_once_per_cfg_branch(server, name, path, calls):
    components = load_pipeline(server.get_pipeline_directory(name), "fp32")
    recorded_calls = count_calls(components.model.model.diffusion_model.get_submodule(path))
    sample_tiny_model(components, steps=5)
    assert len(recorded_calls) == calls


def record_calls(monkeypatch, module, name, calls):
    """Wrap `module.name` so that each call appends (name, first argument) to `calls`."""
    function = getattr(module, name)
    monkeypatch.setattr(
        module, name, lambda *args, **kwargs: calls.append((name, args[0])) or function(*args, **kwargs)
    )


def test_vae_encodes_after_both_prompts(server, monkeypatch):
    components, calls = load_pipeline(server.get_pipeline_directory("qwen-image-2.1"), "fp32"), []
    for name in ("encode_segment", "to_image_tensor"):
        record_calls(monkeypatch, encoders, name, calls)
    sample_tiny_model(components, steps=1)
    assert [name for name, _ in calls] == ["encode_segment"] * 3 + ["to_image_tensor"]


def test_each_checkpoint_is_read_once(server, monkeypatch):
    file_names, calls = files.save_single_files(server, "qwen-image"), []
    directories = {"model_name": "diffusion_models", "clip_name": "text_encoders", "vae_name": "vae"}
    paths = [server.models_directory / directory / file_names[key] for key, directory in directories.items()]
    record_calls(monkeypatch, comfy.utils, "load_torch_file", calls)
    patch_model(load_files(*paths, "qwen-image").model, "qwen-image-edit")
    assert sorted(path for _, path in calls) == sorted(map(str, paths))


def test_modulation_cache_hits_on_new_seed_and_misses_on_new_lora(server):
    components = load_pipeline(server.get_pipeline_directory("qwen-image"), "fp32")
    recorded_calls = count_calls(components.model.model.diffusion_model.transformer_blocks[0].img_mod[1])
    sample_tiny_model(components), sample_tiny_model(components, seed=1, prompt="a cat")
    assert len(recorded_calls) == 1
    lora = save_lora(server, "qwen-image-kohya", create_lora_factors(server, "qwen-image"))
    sample_tiny_model(components, load_lora(components.model, server.models_directory / "loras" / lora))
    assert len(recorded_calls) == 2


def test_schedule_longer_than_modulation_window_matches_reference(server):
    assert (
        server.measure_error("qwen-image", ImageJob(size=Size(32, 32), steps=modulation.WINDOW_SIZE + 6))
        <= PARITY_TOLERANCE
    )


def test_off_schedule_sigmas_match_builtin_model(server):
    def sample_latent(patch):
        sampler = lambda graph: {"sampler": graph.KSamplerSelect(sampler_name="dpm_2"), "true_cfg": False}  # noqa: E731
        return server.run_job("qwen-image", ImageJob(), patch=patch, builtin_sampler=True, sampler=sampler).latent

    assert (
        compute_max_error(sample_latent(None), sample_latent(lambda graph, model: graph.Unpatched(model=model))) <= 1e-5
    )


def test_comfyui_neither_counts_nor_moves_modulation_layers(server):
    model = load_pipeline(server.get_pipeline_directory("qwen-image"), "fp32").model
    weights = model.model.diffusion_model.state_dict()
    modulation_bytes = sum(tensor.nbytes for key, tensor in weights.items() if "_mod." in key)
    assert modulation_bytes > 0.25 * sum(tensor.nbytes for tensor in weights.values())
    assert model.model_size() == sum(tensor.nbytes for tensor in model.model.state_dict().values()) - modulation_bytes
    model.partially_load(torch.device("meta"), 1e12)
    assert all(tensor.is_meta != ("_mod." in key) for key, tensor in model.model.diffusion_model.state_dict().items())


def compile_with_graph_recorder(model, graphs):
    """Return `model` compiled with the built-in node's guard filter and a backend that only appends to `graphs`."""
    torch._dynamo.reset()
    compiled = model.clone()
    backend = lambda graph, inputs, **_: graphs.append(graph) or graph.forward  # noqa: E731
    set_torch_compile_wrapper(compiled, backend, options={"guard_filter_fn": skip_torch_compile_dict})
    return compiled


@pytest.mark.parametrize("name", VARIANT_NAMES)
def test_compiled_matches_eager_without_per_step_recompilation(server, name):
    components, graphs = load_pipeline(server.get_pipeline_directory(name), "fp32"), []
    compiled = compile_with_graph_recorder(components.model, graphs)
    sample_tiny_model(components, compiled, steps=2, cfg=1)
    after_two_steps = len(graphs)
    assert (
        compute_max_error(
            sample_tiny_model(components, compiled, "a cat", steps=6, cfg=1),
            sample_tiny_model(components, prompt="a cat", steps=6, cfg=1),
        )
        <= 1e-5
    )
    assert len(graphs) == after_two_steps > 0
    assert (
        compute_max_error(
            sample_tiny_model(components, compiled, "a much longer prompt"),
            sample_tiny_model(components, prompt="a much longer prompt"),
        )
        <= 1e-5
    )


def test_unmerged_lora_on_quantized_layers_compiles_once(server):
    name, models, graphs = "z-image", server.models_directory, []
    file_names, file = files.save_single_files(server, name), files.save_quantized_model(server, name, "fp8")[0]
    paths = models / "text_encoders" / file_names["clip_name"], models / "vae" / file_names["vae_name"]
    components = load_files(models / "diffusion_models" / file, *paths, name, "fp32")
    eager = load_lora(
        components.model, models / "loras" / save_lora(server, f"{name}-kohya", create_lora_factors(server, name))
    )
    compiled = compile_with_graph_recorder(eager, graphs)
    sample_tiny_model(components, compiled, steps=1, cfg=1)
    after_one_step = len(graphs)
    assert (
        compute_max_error(sample_tiny_model(components, compiled, cfg=1), sample_tiny_model(components, eager, cfg=1))
        <= 1e-5
    )
    assert len(graphs) == after_one_step > 0


def test_builtin_compile_node_matches_reference(server):
    assert (
        server.measure_error(
            "qwen-image",
            ImageJob(),
            patch=lambda graph, model: graph.TorchCompileModel(model=model, backend="inductor"),
        )
        <= PARITY_TOLERANCE
    )


def test_resizing_50_megapixel_photo_has_small_memory_overhead():
    script = """
import resource, torch
from comfyui_plumbline.conditioning.images import resize_and_pad
from comfyui_plumbline.core.sizes import Placement, Size
photo = torch.rand(6144, 8192, 3)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
resize_and_pad(photo, Placement(Size(1184, 896), Size(1184, 896)))
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / photo.nbytes)
"""
    assert float(subprocess.check_output([sys.executable, "-c", script])) < 0.15
