"""Real worker processes. Tests are grouped by their devices and transport, since starting a pool takes seconds."""

import gc
import json
import os
import re
import signal
import threading
import time
import weakref
from dataclasses import replace
from pathlib import Path

import comfy.ldm.qwen_image.controlnet
import comfy.model_detection
import comfy.model_management
import comfy.samplers
import comfy.sd
import psutil
import pytest
import torch
from comfy.controlnet import ControlNet
from comfy.model_management import InterruptProcessingException
from comfy.patcher_extension import CallbacksMP, WrappersMP
from comfy_extras.nodes_easycache import EasyCacheNode
from comfy_extras.nodes_model_advanced import ModelSamplingAuraFlow

from comfy_server import Server, install_pack
from comfyui_plumbline.comfy_compat.models import get_diffusion_model, get_unet_config
from comfyui_plumbline.conditioning.regions import attach_region
from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.core.variants import SamplingConfig
from comfyui_plumbline.loading.patch_model import patch_model
from comfyui_plumbline.loading.regional_lora import RegionalLoraFile
from comfyui_plumbline.loading.transformer import load_transformer
from comfyui_plumbline.lora.weight_adapters import build_builtin_delta
from comfyui_plumbline.model_patches.attach import attach_sampling_config
from comfyui_plumbline.models import VARIANTS
from comfyui_plumbline.parallel import residency, speeds
from comfyui_plumbline.parallel.proxy import parallelize_model
from comfyui_plumbline.parallel.shape import ModelShape
from comfyui_plumbline.parallel.workers import pool, process
from comfyui_plumbline.sampling.sample import attach_nag, run_sampling
from comfyui_plumbline.sampling.tiling.attach import enable_tiling
from comfyui_plumbline.utils.messages import WARNING_PREFIX, capture_messages
from comfyui_plumbline.verify.reference_pipeline import ImageJob, compute_max_error
from comfyui_plumbline.verify.tiny_models import randomize_weights
from harness import files
from harness.direct import attach_random_lora, create_conditioning, create_latent, create_noise, run_sampler
from harness.graph import GraphBuilder
from harness.server import create_image
from harness.waiting import wait_until

TOLERANCE = 1e-5
QWEN, QWEN_EDIT_2511, QWEN21 = "qwen-image", "qwen-image-edit-2511", "qwen-image-2.1"
CFG_JOB = ImageJob(negative_prompt="blurry and grey", cfg=3, size=Size(112, 80), steps=2)  # 35 tokens
EDIT_JOB = replace(CFG_JOB, references=[create_image(100, 150, 1), create_image(170, 90, 2)])
JOBS = {QWEN: CFG_JOB, QWEN_EDIT_2511: EDIT_JOB, QWEN21: replace(EDIT_JOB, size=Size(160, 96)), "z-image": CFG_JOB}
CFG_SPLIT = "The prompt and the negative are computed in parallel"
FIVE_STEPS = (1.0, 0.9, 0.7, 0.5, 0.3, 0.0)

pytestmark = pytest.mark.usefixtures("isolated_workers")


@pytest.fixture
def qwen(pipelines):
    return pipelines.load_components(QWEN).model


def parallelize_on_cpus(model, split="sequence", ranks=2, transport="auto"):
    return parallelize_model(model, ",".join(["cpu"] * ranks), split, transport)


def compare_with_one_device(
    model, run=run_sampler, transform=lambda unchanged: unchanged, plan="divided|in parallel|side by side", **settings
):
    """Assert that the result matches one device's and that the regex `plan` matches the messages. Return them."""
    parallel_model = transform(parallelize_on_cpus(model, **settings))
    with capture_messages() as messages:
        actual = run(parallel_model)
    assert compute_max_error(actual, run(transform(model))) <= TOLERANCE
    assert re.search(plan, "\n".join(messages))
    return "\n".join(messages)


def sample_with_cfg(model, **settings):
    return run_sampler(model, cfg=3, **settings)


def list_worker_processes():
    return [psutil.Process(worker.popen.pid) for worker in residency.pool_manager.pool.workers]


def get_bytes_sent():
    return max(sent for *_, sent in residency.pool_manager.pool.step_statistics)


def load_model(path, name=QWEN, dtype="fp32"):
    return attach_sampling_config(
        load_transformer(path, VARIANTS[name], dtype), SamplingConfig(VARIANTS[name], VARIANTS[name].schedule)
    )


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize(("ranks", "transport"), [(4, "shared_memory"), (3, "distributed"), (2, "shared_memory")])
def test_result_matches_single_device(pipelines, ranks, transport, name):
    model, job = attach_random_lora(pipelines.load_components(name).model), JOBS[name]
    plans = {"sequence": f"divided between CPU 0.* and CPU {ranks - 1}", "cfg": CFG_SPLIT, "batch": "on CPU . and on"}
    for split, plan in plans.items():
        run = lambda model, split=split: pipelines.sample_tensor(model, replace(job, batch_size=1 + (split == "batch")))  # noqa: E731
        compare_with_one_device(model, run, plan=plan, split=split, ranks=ranks, transport=transport)
        assert (get_bytes_sent() == 0) == (split == "batch" or (split == "cfg" and ranks == 2))
    assert len(list_worker_processes()) == ranks


@pytest.mark.parametrize("name", [QWEN_EDIT_2511, QWEN21, "z-image"])
def test_attention_guidance_matches_single_device(pipelines, name):
    model, job = pipelines.load_components(name).model, replace(JOBS[name], prompt="a (red:2) fox")
    positive, negative, latent = pipelines.encode_job(model, job, weighted=True)
    layers = get_diffusion_model(model).named_modules()
    layer, module = next(item for item in layers if item[0].endswith(("to_out.0", "attention.out")))
    factors = {"lora_A": create_noise(2, module.in_features), "lora_B": create_noise(module.out_features, 2)}
    path = pipelines.root / f"{name}-region.safetensors"
    files.save_tensors(
        {f"diffusion_model.{layer}.{side}.weight": 0.1 * factor for side, factor in factors.items()}, path
    )
    positive = attach_region(
        positive, "a hat", create_noise(1, *job.size[::-1]).sigmoid(), lora=RegionalLoraFile(path, 1)
    )
    compare_with_one_device(
        attach_nag(model),
        lambda model: run_sampling(model, positive, negative, latent, 0, 2, 1, variety=0.5)["samples"],
    )


@pytest.mark.parametrize(("name", "tokens", "keys"), [(QWEN_EDIT_2511, 24 + 6, 24 + 6), (QWEN21, 96, 96 + 24)])
def test_planner_counts_reference_tokens(pipelines, name, tokens, keys):
    """Qwen-Image 2.1 has its references in the KV cache, so they count only as keys."""
    model, workloads = pipelines.load_components(name).model, []
    edit = create_conditioning(reference_latents=[create_latent(model, 4, 6)], image_slots=(2,))
    with pytest.MonkeyPatch.context() as patch:
        get_workload = ModelShape.get_workload
        patch.setattr(ModelShape, "get_workload", lambda *args: workloads.append(get_workload(*args)) or workloads[-1])
        run_sampler(parallelize_on_cpus(model), edit, edit, sigmas=(1, 0))
    assert {(workload.token_count, workload.key_count) for workload in workloads} == {(tokens, keys)}


@pytest.mark.parametrize("split", ["sequence", "batch"])
def test_run_leaves_no_reference_cycle_to_model(qwen, split):
    def run_and_get_weakref():
        run_sampler(
            model := parallelize_on_cpus(enable_tiling(qwen, 64, 16) if split == "batch" else qwen, split),
            sigmas=(0.5, 0),
        )
        return weakref.ref(model)

    gc.disable()
    try:
        assert run_and_get_weakref()() is None
    finally:
        gc.enable()


@pytest.fixture
def set_speeds(qwen):
    """Yield a function that overwrites the saved speeds of the two devices."""
    run_sampler(parallelize_on_cpus(qwen))
    before = speeds.get_speeds_path().read_text()

    def write_speeds(*devices):
        defaults = {"linear": 1e9, "attention": 1e9, "chunk": 32, "link": 1e9, "upload": 1e9, "room": 1e12}
        speeds.get_speeds_path().write_text(
            json.dumps({key: [defaults | overrides for overrides in devices] for key in json.loads(before)})
        )

    yield write_speeds
    speeds.get_speeds_path().write_text(before)


def test_auto_split_assigns_one_image_or_branch_per_device(qwen, set_speeds):
    set_speeds({"link": 1e6}, {"link": 1e6})
    pair = lambda model: run_sampler(model, start=create_latent(model, batch=2))  # noqa: E731
    for run, plan in ((pair, "batch.*on CPU 0 and on CPU 1"), (sample_with_cfg, f"{CFG_SPLIT}, on CPU 0 and on CPU 1")):
        compare_with_one_device(qwen, run, split="auto", plan=plan)
        assert get_bytes_sent() == 0


def test_auto_split_samples_locally_at_low_bandwidth(qwen, set_speeds):
    set_speeds({"link": 1e3}, {"link": 1e3})
    residency.pool_manager.pool.step_statistics.clear()
    assert "divided" not in compare_with_one_device(qwen, split="auto", plan="not used")
    assert not residency.pool_manager.pool.step_statistics


def test_token_fractions_follow_saved_speeds_deterministically(qwen, set_speeds):
    set_speeds({"linear": 2e9, "attention": 2e9}, {})
    saved = speeds.get_speeds_path().read_text()
    run = lambda model: run_sampler(model, start=create_latent(model, 32, 32), sigmas=(1.0, 0.0))  # noqa: E731
    compare_with_one_device(qwen, run, split="auto", plan=r"CPU 0 \(67%\) and CPU 1 \(33%\)")
    assert torch.equal(run(parallelize_on_cpus(qwen, "auto")), run(parallelize_on_cpus(qwen, "auto")))
    assert speeds.get_speeds_path().read_text() == saved


@pytest.mark.parametrize(
    ("saved_flops", "is_unchanged"), [(1e3, False), (1e18, True)], ids=["busy when saved", "busy when remeasured"]
)
def test_saved_speeds_are_replaced_only_by_higher_measurements(qwen, set_speeds, saved_flops, is_unchanged):
    set_speeds({"linear": 1e18, "link": 1e18}, {"linear": saved_flops, "link": 1e18})
    before = speeds.get_speeds_path().read_text()
    residency.pool_manager.speed_keys.clear()
    assert (
        ("have increased" not in compare_with_one_device(qwen))
        == (speeds.get_speeds_path().read_text() == before)
        == is_unchanged
    )


def test_unwritable_speeds_are_cached_in_memory(qwen, tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    monkeypatch.setattr(speeds, "get_speeds_path", lambda: tmp_path / "a file" / "speeds.json")
    monkeypatch.setattr(residency.pool_manager, "unsaved_speeds", {})
    assert re.search(f"{WARNING_PREFIX}.*speeds.json", compare_with_one_device(qwen))
    assert WARNING_PREFIX not in compare_with_one_device(qwen)


def test_lora_changes_reach_workers_despite_unchanged_patches_uuid(qwen):
    """Later ComfyUI releases reuse `patches_uuid` after changes. A full diff is merged into a memory-mapped weight."""
    difference = qwen.clone()
    difference.add_patches({"diffusion_model.txt_norm.weight": ("diff", (create_noise(256),))})
    run_sampler(parallelize_on_cpus(qwen))
    before, load_request = list_worker_processes(), residency.pool_manager.pool.model
    for model in (attach_random_lora(qwen), attach_random_lora(attach_random_lora(qwen)), qwen.clone()):
        model.patches_uuid = qwen.patches_uuid
        compare_with_one_device(model)
    compare_with_one_device(difference)
    compare_with_one_device(qwen, transform=attach_random_lora)
    assert list_worker_processes() == before and residency.pool_manager.pool.model is load_request


def test_overwritten_model_file_is_fully_reloaded(pipelines, tmp_path):
    first = files.load_weights(pipelines.get_pipeline_directory(QWEN) / "transformer")
    second, path = {key: 1.1 * tensor for key, tensor in first.items()}, tmp_path / "model.safetensors"
    files.save_tensors(first, path)
    files.save_tensors(second, tmp_path / "second.safetensors")
    model = load_model(path)
    run_sampler(parallelize_on_cpus(model))
    path.write_bytes((tmp_path / "second.safetensors").read_bytes())
    for model_now in (model, load_model(path)):  # the built-in loader does not run again, but ours does
        assert (
            compute_max_error(
                run_sampler(parallelize_on_cpus(model_now)), run_sampler(load_model(tmp_path / "second.safetensors"))
            )
            <= TOLERANCE
        )


@pytest.mark.parametrize("kind", ["fp8_scaled", "nvfp4"])
def test_quantized_model_matches_single_device(pipelines, tmp_path, kind):
    stored = files.convert_transformer(files.load_weights(pipelines.get_pipeline_directory("z-image") / "transformer"))
    files.save_tensors(files.quantize_state_dict(stored, kind)[0], path := tmp_path / "quantized.safetensors")
    compare_with_one_device(attach_random_lora(load_model(path, "z-image")))


def test_builtin_fp8_model_with_modulation_lora_matches_single_device(pipelines, qwen, tmp_path, monkeypatch):
    stored, _ = files.quantize_state_dict(
        files.load_weights(pipelines.get_pipeline_directory(QWEN) / "transformer"), "fp8"
    )
    files.save_tensors(stored, path := tmp_path / "qwen_image_fp8.safetensors")
    sizes = {key: value for key, value in get_unet_config(qwen).items() if key != "dtype"}  # it detects only real sizes
    monkeypatch.setattr(comfy.model_detection, "detect_unet_config", lambda *_, **__: dict(sizes))
    builtin = comfy.sd.load_diffusion_model(str(path), {"dtype": torch.float8_e4m3fn})
    delta = build_builtin_delta({"lora_up.weight": create_noise(6 * 256, 2), "lora_down.weight": create_noise(2, 256)})
    assert builtin.add_patches({"diffusion_model.transformer_blocks.0.img_mod.1.weight": delta}, 0.01)
    compare_with_one_device(patch_model(builtin, QWEN), sample_with_cfg)


def test_plumbline_controlnet_with_step_range_and_batch_matches_single_device(pipelines):
    model = pipelines.apply_controlnet("2.1 Fun", end_percent=0.5)
    for split in ("sequence", "batch"):
        compare_with_one_device(
            model,
            lambda model: pipelines.sample_tensor(model, ImageJob(size=Size(96, 64), steps=2, batch_size=2)),
            split=split,
        )


@pytest.mark.parametrize("split", ["sequence", "cfg"])
def test_instantx_reads_positive_prompt_on_every_rank(pipelines, split):
    compare_with_one_device(
        pipelines.apply_controlnet("InstantX Union"), lambda model: pipelines.sample_tensor(model, CFG_JOB), split=split
    )


def test_layered_model_matches_single_device(pipelines):
    job = replace(CFG_JOB, references=[create_image(112, 80, 1, "RGBA")])
    compare_with_one_device(
        pipelines.load_components("qwen-image-layered").model,
        lambda model: pipelines.sample_tensor(model, job, layers=2),
    )


@pytest.mark.parametrize("split", ["sequence", "cfg"])
def test_builtin_controlnet_matches_single_device(pipelines, qwen, split):
    sizes = {"num_layers": 2, "num_attention_heads": 2, "joint_attention_dim": 256, "dtype": torch.float32}
    network = comfy.ldm.qwen_image.controlnet.QwenImageControlNetModel(**sizes, operations=comfy.ops.manual_cast)
    randomize_weights(network, seed=0)
    latents = {"compression_ratio": 1, "latent_format": comfy.latent_formats.Wan21(), "extra_conds": []}
    control = ControlNet(network, load_device=torch.device("cpu"), **latents)
    control.set_cond_hint(create_noise(1, 3, 64, 96).sigmoid(), vae=pipelines.load_components(QWEN).vae)
    run = lambda model: sample_with_cfg(model, positive=create_conditioning(control=control))  # noqa: E731
    compare_with_one_device(qwen, run, split=split)
    assert compute_max_error(run(qwen), sample_with_cfg(qwen)) > 100 * TOLERANCE


@pytest.mark.parametrize("negative_tokens", [5, 7])  # with prompts of one length, ComfyUI batches the branches
def test_easycache_matches_single_device(qwen, negative_tokens):
    cached = lambda model: EasyCacheNode.execute(model, 3.0, 0.0, 1.0, False).args[0]  # noqa: E731
    run = lambda model: sample_with_cfg(model, negative=create_conditioning(negative_tokens, seed=2), sigmas=FIVE_STEPS)  # noqa: E731
    compare_with_one_device(qwen, run, transform=cached, split="cfg")
    assert compute_max_error(run(cached(qwen)), run(qwen)) > 100 * TOLERANCE


def test_third_party_wrappers_options_and_callbacks_are_applied(qwen):
    def add_third_party_hooks(model):
        model = ModelSamplingAuraFlow().patch_aura(model, 2)[0]
        model.set_model_unet_function_wrapper(lambda apply, call: apply(call["input"], call["timestep"], **call["c"]))
        model.add_wrapper(WrappersMP.DIFFUSION_MODEL, lambda run, x, t, *a, **k: run(x, t * 0.5, *a, **k))
        model.model_options["transformer_options"] |= {"guides": object(), "by_block": {1: torch.ones(1)}}
        model.add_callback(CallbacksMP.ON_PRE_RUN, calls.append)
        return model

    calls = []
    assert WARNING_PREFIX not in compare_with_one_device(
        qwen, sample_with_cfg, transform=add_third_party_hooks, split="cfg"
    )
    assert len(calls) == 2


def test_area_conditioning_with_cfg_cutoff_and_intermediate_sigmas(pipelines):
    class CFGCutoffGuider(comfy.samplers.CFGGuider):
        def predict_noise(self, x, sigmas, *args, **kwargs):
            self.cfg = 3 if sigmas[0] == 1 else 1
            return super().predict_noise(x, sigmas, *args, **kwargs)

    def sample_with_guider(model):
        guider, start = CFGCutoffGuider(model), create_latent(model)
        guider.set_conds(
            create_conditioning()
            + create_conditioning(3, seed=3, area=(4, 6, 2, 2))
            + create_conditioning(seed=4, end_percent=0.3),
            create_conditioning(5),
        )
        sampler = comfy.samplers.sampler_object("dpm_2")
        return guider.sample(start, torch.zeros_like(start), sampler, torch.tensor([1, 0.6, 0.3, 0]), disable_pbar=True)

    for name in (QWEN, QWEN21):
        compare_with_one_device(
            pipelines.load_components(name).model, sample_with_guider, split="cfg", plan=f"(?s){CFG_SPLIT}.*divided"
        )


def add_attention_override(model):
    model.model_options["transformer_options"]["optimized_attention_override"] = lambda f, q, *a, **k: f(q / 2, *a, **k)


def add_patch_after_first_step(model):
    def wrap_predict_noise(executor, x, sigmas, options, *args):
        patches = {"patches": {"double_block": [lambda args: args | {"img": args["img"] / 2}]}} if sigmas[0] < 1 else {}
        return executor(x, sigmas, options | {"transformer_options": options["transformer_options"] | patches}, *args)

    model.add_wrapper(WrappersMP.PREDICT_NOISE, wrap_predict_noise)


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        (add_attention_override, "attention override"),
        (add_patch_after_first_step, "(?s)divided.*patch 'double_block'"),
        (lambda model: setattr(model, "cached_patcher_init", None), "GGUF"),
        (
            lambda model: model.add_patches(
                attach_random_lora(model).get_key_patches("diffusion_model.img_in"), 0.5, 0.5
            ),
            "merge",
        ),
    ],
)
def test_unserializable_patch_falls_back_to_single_device_with_warning(qwen, change, expected_message):
    def apply_change(model):
        change(model := attach_random_lora(model))
        return model

    assert f"{WARNING_PREFIX}Sampling on one device" in compare_with_one_device(
        qwen, sample_with_cfg, transform=apply_change, plan=expected_message
    )


def test_forward_hook_falls_back_to_single_device(qwen):
    with get_diffusion_model(qwen).img_in.register_forward_hook(lambda _, __, out: out / 2):
        compare_with_one_device(qwen, plan="hooks or patches on the model's layers")


def test_restored_layer_forward_does_not_trigger_fallback(qwen):
    layer = get_diffusion_model(qwen).img_in
    layer.forward = layer.forward  # how ComfyUI undoes a bypass LoRA
    try:
        assert WARNING_PREFIX not in compare_with_one_device(qwen)
    finally:
        del layer.forward


def test_model_is_not_loaded_locally_and_pool_survives_eviction(qwen):
    run_sampler(qwen)
    run_sampler(parallelize_on_cpus(qwen))
    before = list_worker_processes()
    assert not any(entry.model.is_clone(qwen) for entry in comfy.model_management.current_loaded_models)
    assert [entry.model_unload(1e9) for entry in residency.pool_manager.memory_listeners] == [False]
    compare_with_one_device(qwen)
    assert list_worker_processes() == before


def test_shared_memory_is_anonymous_and_no_socket_listens(qwen):
    run_sampler(parallelize_on_cpus(qwen))
    for worker in list_worker_processes():
        maps = Path(f"/proc/{worker.pid}/maps").read_text().splitlines()
        shared = {line.split(maxsplit=5)[-1] for line in maps if " rw-s " in line}
        assert "/memfd:plumbline (deleted)" in shared and all(name.endswith("(deleted)") for name in shared)
        assert not worker.net_connections("inet") and not worker.children()
        assert not any(os.path.exists(connection.laddr) for connection in worker.net_connections("unix"))  # noqa: PTH110


def test_model_loading_uses_little_private_memory(pipelines, tmp_path):
    """RLIMIT_DATA counts all private writable memory, even transient, as the Windows commit limit does."""
    small = files.convert_transformer(files.load_weights(pipelines.get_pipeline_directory(QWEN21) / "transformer"))
    block = {key: tensor for key, tensor in small.items() if "blocks.0." in key}
    deep = small | {key.replace(".0.", f".{i}.", 1): tensor for i in range(4, 200) for key, tensor in block.items()}
    files.save_tensors(deep, path := tmp_path / "deep.safetensors")
    sample_one_token = lambda model: run_sampler(  # noqa: E731
        parallelize_on_cpus(model), create_conditioning(1), start=create_latent(model, 1, 1), sigmas=(1.0, 0.0)
    )
    sample_one_token(pipelines.load_components(QWEN21, "bf16").model)
    limits = {worker: worker.rlimit(psutil.RLIMIT_DATA) for worker in list_worker_processes()}
    for worker, (_, hard) in limits.items():
        used = 1024 * int(re.search(r"VmData:\s*(\d+)", Path(f"/proc/{worker.pid}/status").read_text())[1])
        worker.rlimit(psutil.RLIMIT_DATA, (used + int(0.15 * path.stat().st_size), hard))
    assert sample_one_token(load_model(path, QWEN21, "bf16")).isfinite().all()
    for worker, limit in limits.items():
        worker.rlimit(psutil.RLIMIT_DATA, limit)


def test_repeated_prompts_leak_no_descriptors_threads_or_memory(pipelines):
    model = pipelines.load_components(QWEN21).model

    def measure_resources(prompts):
        for seed in prompts:
            run_sampler(
                parallelize_on_cpus(attach_random_lora(model)), create_conditioning(seed=seed), sigmas=(1.0, 0.0)
            )
        processes = [psutil.Process(), *list_worker_processes()]
        return (
            [(p.pid, p.num_fds(), p.num_threads()) for p in processes[1:]],
            processes[0].num_fds(),
            processes[1].memory_info().rss,
        )

    counts, fds, used = measure_resources(range(4))
    later_counts, later_fds, later_used = measure_resources(range(4, 16))
    assert later_counts == counts and later_fds <= fds
    assert later_used < used + (10 << 20)


def run_with_interruption(model, action):
    """Call `action` in a run's second step. Return the exception, the seconds until it was raised, and the messages."""
    action_times = []

    def wrap_predict_noise(executor, x, sigmas, *args):
        if sigmas[0] < 1 and not action_times:
            action_times.append(time.monotonic())
            action()
        return executor(x, sigmas, *args)

    model.add_wrapper(WrappersMP.PREDICT_NOISE, wrap_predict_noise)
    with pytest.raises((InterruptProcessingException, pool.WorkerError)) as raised, capture_messages() as messages:
        run_sampler(model, sigmas=FIVE_STEPS)
    return raised.value, time.monotonic() - action_times[0], "\n".join(messages)


def cancel_prompt():
    comfy.model_management.interrupt_current_processing()


def test_pool_survives_cancel(qwen):
    run_sampler(parallelize_on_cpus(qwen))
    before = list_worker_processes()
    assert isinstance(run_with_interruption(parallelize_on_cpus(qwen), cancel_prompt)[0], InterruptProcessingException)
    compare_with_one_device(qwen)
    assert list_worker_processes() == before


def test_worker_out_of_memory_is_reported(qwen):
    run_sampler(parallelize_on_cpus(qwen))
    worker = list_worker_processes()[1]
    worker.rlimit(psutil.RLIMIT_AS, (worker.memory_info().vms + (20 << 20),) * 2)
    with pytest.raises(pool.WorkerError, match=r"Worker 1.*memory.*smaller image"):
        run_sampler(parallelize_on_cpus(qwen), start=create_latent(qwen, 256, 256))


@pytest.mark.parametrize("transport", ["shared_memory", "distributed"])
def test_pool_recovers_from_killed_or_hung_worker(qwen, transport):
    """After each fault, the next prompt must give the correct result."""

    def hang_and_cancel():
        list_worker_processes()[1].suspend()
        threading.Timer(0.1, cancel_prompt).start()

    segments = set(Path("/dev/shm").iterdir())
    for fault, kind, message in (
        (
            lambda: list_worker_processes()[1].send_signal(signal.SIGKILL),
            pool.WorkerError,
            "Worker 1 (cpu) was killed by signal 9",
        ),
        (hang_and_cancel, InterruptProcessingException, f"{WARNING_PREFIX}Worker 1 (cpu) did not stop"),
    ):
        compare_with_one_device(qwen, transport=transport)
        before = list_worker_processes()
        assert {connection.laddr.ip for worker in before for connection in worker.net_connections()} <= {"127.0.0.1"}
        error, seconds, messages = run_with_interruption(parallelize_on_cpus(qwen, transport=transport), fault)
        assert isinstance(error, kind) and message in f"{error}{messages}" and seconds < 5
        assert not any(worker.is_running() for worker in before)
    assert set(Path("/dev/shm").iterdir()) <= segments


def test_worker_startup_failure_is_reported(qwen, tmp_path, monkeypatch):
    residency.release_pool()
    monkeypatch.setattr(process, "ENTRY_POINT", script := tmp_path / "broken.py")
    script.write_text("import a_missing_module")
    with pytest.raises(pool.WorkerError, match=r"exited with code 1.*a_missing_module"):
        run_sampler(parallelize_on_cpus(qwen))


def test_step_timeout_names_hung_worker(qwen, monkeypatch):
    compare_with_one_device(qwen)
    monkeypatch.setattr(pool, "STEP_TIMEOUT_SECONDS", 2)
    error, *_ = run_with_interruption(parallelize_on_cpus(qwen), lambda: list_worker_processes()[1].suspend())
    assert str(error).startswith("Worker 1 (cpu) made no progress for 2 s")


def test_parallel_node_runs_in_server_and_workers_exit_with_it(server, tmp_path):
    install_pack(tmp_path)
    (tmp_path / "models").symlink_to(server.models_directory)

    def queue_job(job, **inputs):
        graph = GraphBuilder(client, server.schemas)
        parts = server.add_loader(graph, QWEN)
        latent = server.add_sampler(
            graph, graph.PlumblineParallel(model=parts, **inputs), server.add_encode(graph, parts, job), job
        )
        graph.PreviewImage(images=graph.PlumblineDecode(samples=latent, vae=parts[2]))
        return client.queue_prompt(graph.prompt)

    def list_children():
        return psutil.Process(client.process.pid).children()

    with Server(tmp_path, ["--cpu"]) as client:
        assert "samples normally" in str(client.wait_for_prompt(queue_job(ImageJob(steps=1))))
        messages = str(
            client.wait_for_prompt(queue_job(CFG_JOB, devices="cpu,cpu", split="cfg", transport="shared_memory"))
        )
        assert "Ready to sample on CPU 0 and CPU 1" in messages and messages.index("Starting workers") < messages.index(
            CFG_SPLIT
        )
        assert (tmp_path / "user" / "plumbline" / "device-speeds.json").exists()
        queue_job(ImageJob(steps=10_000), devices="cpu,cpu", split="sequence")
        wait_until(lambda: re.search(rb"[1-9]\d*/10000", client.log.read_bytes()), 60)
        orphans = list_children()
    assert len(orphans) == 2
    wait_until(lambda: all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in orphans), 60)
