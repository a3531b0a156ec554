"""The image with a LoRA matches that of the reference pipeline with the LoRA's delta merged."""

from unittest import mock

import pytest
import torch
from comfy.model_management import load_models_gpu
from comfy.sd import load_lora_for_models
from comfy_extras.nodes_model_merging import ModelMergeSimple
from safetensors.torch import load_file

from comfyui_plumbline.core.variants import SamplingConfig
from comfyui_plumbline.loading.lora import load_lora
from comfyui_plumbline.loading.precision import DTYPES
from comfyui_plumbline.loading.transformer import load_transformer
from comfyui_plumbline.lora.unmerged import get_adapters, unmerge_loras
from comfyui_plumbline.model_patches.attach import attach_sampling_config
from comfyui_plumbline.models import VARIANTS
from comfyui_plumbline.models.common.linear import LinearExecutor
from comfyui_plumbline.nodes.lora import LoadLoraNode
from comfyui_plumbline.parallel.workers.transfer import deserialize_patches, serialize_patches
from comfyui_plumbline.verify.reference_pipeline import ImageJob, generate_reference_image
from harness import files
from harness.direct import create_noise, run_sampler
from harness.loras import DIALECTS, build_lora_patch, compute_deltas, create_lora_factors, override_weights, save_lora
from harness.server import FAMILIES, PARITY_TOLERANCE, WIDE, compute_image_error

JOB = ImageJob(steps=2)


def generate_merged_reference(server, name, *extra_deltas, base=None):
    with override_weights(server.load_reference_pipeline(name).transformer, base, *extra_deltas):
        return generate_reference_image(server.load_reference_pipeline(name), JOB)


def assert_matches_merged(server, name, patch, *extra_deltas, source=None):
    expected = generate_merged_reference(server, name, *extra_deltas)
    assert compute_image_error(server.run_job(source or name, JOB, patch=patch).image, expected) <= PARITY_TOLERANCE
    assert compute_image_error(server.get_reference_image(name, JOB), expected) > 10 * PARITY_TOLERANCE


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("name", FAMILIES)
def test_trainer_format_matches_merged_reference(server, name, dialect):
    layer_factors = create_lora_factors(server, name)
    assert_matches_merged(
        server,
        name,
        build_lora_patch(save_lora(server, f"{name}-{dialect}", layer_factors, dialect)),
        compute_deltas(layer_factors),
    )


def test_file_saved_by_peft_and_diffusers_matches_reference(server):
    from peft import LoraConfig, get_peft_model_state_dict

    pipeline = type(server.load_reference_pipeline("qwen-image")).from_pretrained(
        server.get_pipeline_directory("qwen-image"), dtype=torch.float32
    )
    config = LoraConfig(
        r=4,
        lora_alpha=6,
        target_modules=["to_q", "to_v"],
        alpha_pattern={"to_v": 1},
        use_rslora=True,
        init_lora_weights=False,
    )
    pipeline.transformer.add_adapter(config)
    layers = get_peft_model_state_dict(pipeline.transformer)
    pipeline.save_lora_weights(
        server.models_directory / "loras",
        layers,
        weight_name="real.safetensors",
        transformer_lora_adapter_metadata=config.to_dict(),
    )
    result = server.run_job("qwen-image", JOB, patch=build_lora_patch("real.safetensors"))
    assert compute_image_error(result.image, generate_reference_image(pipeline, JOB)) <= PARITY_TOLERANCE


@pytest.mark.parametrize("name", FAMILIES)
def test_stacked_loras_with_negative_strength_and_offloading(server, name):
    one, other = create_lora_factors(server, name), create_lora_factors(server, name, "to_k|to_v|mod", seed=1)
    first = build_lora_patch(save_lora(server, f"{name}-kohya", one), 0.7)
    second = build_lora_patch(save_lora(server, f"{name}-other", other), -1.5)
    both = compute_deltas(one, 0.7), compute_deltas(other, -1.5)
    assert_matches_merged(server, name, lambda graph, model: second(graph, first(graph, model)), *both)
    assert_matches_merged(
        server, name, lambda graph, model: graph.Offload(model=second(graph, first(graph, model))), *both
    )
    assert server.measure_error(name, JOB) <= PARITY_TOLERANCE  # the base model is unmodified


@pytest.mark.parametrize("name", FAMILIES)
def test_builtin_lora_loader_matches_merged_reference(server, name):
    layer_factors = create_lora_factors(server, name)
    file = save_lora(server, f"{name}-ai-toolkit", layer_factors, "ai-toolkit")
    assert_matches_merged(
        server,
        name,
        lambda graph, model: graph.LoraLoaderModelOnly(model=model, lora_name=file),
        compute_deltas(layer_factors),
    )


def save_lokr(server, stem, layer, rows, columns, low_rank):
    generator = torch.Generator().manual_seed(0)
    small, left, right = (
        torch.randn(shape, generator=generator) for shape in ((4, 4), (rows // 4, 2), (2, columns // 4))
    )
    small *= 0.02
    parts = {"lokr_w2_a": left, "lokr_w2_b": right} if low_rank else {"lokr_w2": left @ right}
    parts |= {"lokr_w1": small, "alpha": torch.tensor(1.0 if low_rank else torch.inf)}
    file = files.save_tensors(
        {f"diffusion_model.{layer}.{key}": t for key, t in parts.items()},
        server.models_directory / "loras" / f"{stem}.safetensors",
    )
    return file, torch.kron(small, left @ right) * (0.5 if low_rank else 1)


@pytest.mark.parametrize("low_rank", [False, True])
def test_lokr_changes_only_its_rows_of_fused_weight(server, low_rank):
    file, delta = save_lokr(server, f"lokr-{low_rank}", "layers.0.attention.to_k", 384, 384, low_rank)
    assert_matches_merged(server, "z-image", build_lora_patch(file), {"layers.0.attention.to_k.weight": delta})


@pytest.mark.parametrize("lora", ["split", "fused", "fused lokr"])
@pytest.mark.parametrize("file", ["split", "fused"])
def test_qwen21_accepts_fused_and_split_gate_up(server, file, lora):
    name, mlp = "qwen-image-2.1", "transformer_blocks.0.img_mlp"
    (down, gate), (_, up) = create_lora_factors(server, name, r"0\.img_mlp\.(gate|proj)").values()
    split = {f"{mlp}.gate_layer": (down, gate), f"{mlp}.proj": (down, up)}
    expected = compute_deltas(split)
    if lora == "fused lokr":
        lora_file, delta = save_lokr(server, "gate-up-lokr", f"{mlp}.gate_up", 2 * len(up), 384, low_rank=True)
        expected = dict(zip(expected, delta.chunk(2), strict=True))
    else:
        lora_file = save_lora(
            server, f"gate-up-{lora}", split if lora == "split" else {f"{mlp}.gate_up": (down, torch.cat([gate, up]))}
        )
    assert_matches_merged(
        server,
        name,
        build_lora_patch(lora_file),
        expected,
        source=files.build_files_loader(server, name) if file == "fused" else name,
    )


def test_full_rank_weight_and_bias_deltas(server):
    layer, generator = "transformer_blocks.0.img_mod.1", torch.Generator().manual_seed(0)
    weight, bias = torch.randn(2304, 384, generator=generator) / 50, torch.randn(2304, generator=generator) / 5
    file = files.save_tensors(
        {f"{layer}.diff": weight, f"{layer}.diff_b": bias}, server.models_directory / "loras" / "diff.safetensors"
    )
    assert_matches_merged(
        server, "qwen-image", build_lora_patch(file), {f"{layer}.weight": weight, f"{layer}.bias": bias}
    )


@pytest.mark.parametrize("kind", ["fp8", "fp8_scaled", "nvfp4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_small_lora_is_preserved_on_quantized_weights(server, family, kind):
    name = family + WIDE
    layer_factors = create_lora_factors(server, name, size=0.01)
    file, dequantized = files.save_quantized_model(server, name, kind)
    source = files.build_files_loader(server, name, model_name=file)
    lora = build_lora_patch(save_lora(server, f"{name}-small", layer_factors), 0.5)
    effect = (
        server.run_job(source, JOB, patch=lambda graph, m: lora(graph, lora(graph, m))).image
        - server.run_job(source, JOB).image
    )
    assert (
        compute_image_error(
            effect,
            generate_merged_reference(server, name, compute_deltas(layer_factors), base=dequantized)
            - generate_merged_reference(server, name, base=dequantized),
        )
        <= 0.01
    )


@pytest.mark.parametrize(("dtype", "loader"), [("bf16", "plumbline"), ("fp32", "builtin")])
@pytest.mark.parametrize("kind", ["bf16", "fp8", "fp8_scaled", "int8_convrot"])
def test_update_is_preserved_in_layer_output(server, tmp_path, kind, dtype, loader):
    """Updates are 0.03% to 10% of the weight. 16-bit outputs round, so the change is projected onto the update."""
    name, variant, layer = "z-image" + WIDE, VARIANTS["z-image"], "layers.0.feed_forward.w1"
    file = (
        files.save_single_files(server, name)["model_name"]
        if kind == "bf16"
        else files.save_quantized_model(server, name, kind)[0]
    )
    model = load_transformer(server.models_directory / "diffusion_models" / file, variant, dtype)
    model = attach_sampling_config(model, SamplingConfig(variant, variant.schedule))
    weight = files.load_weights(server.get_pipeline_directory(name) / "transformer")[f"{layer}.weight"].float()
    x = create_noise(1, 4096 if dtype == "bf16" else 64, weight.shape[1]).to(DTYPES[dtype])

    def compute_output(model):
        model = unmerge_loras(model)
        load_models_gpu([model, *model.get_nested_additional_models()])
        return (
            LinearExecutor(get_adapters(model))(model.model.diffusion_model.get_submodule(layer), x).double().flatten()
        )

    baseline = compute_output(model)
    down = create_noise(16, weight.shape[1], seed=1)
    up = create_noise(len(weight), 16, seed=2)
    for size in (3e-4, 6e-3, 1e-1):
        scaled = up * size * weight.norm() / (up @ down).norm()
        tensors = {f"diffusion_model.{layer}.lora_A.weight": down, f"diffusion_model.{layer}.lora_B.weight": scaled}
        if loader == "plumbline":
            patched = load_lora(model, tmp_path / files.save_tensors(tensors, tmp_path / f"{size}.safetensors"))
        else:
            patched = load_lora_for_models(model, None, tensors, 1, 0)[0]
        update = (x.float() @ down.T @ scaled.T).double().flatten()
        assert (compute_output(patched) - baseline) @ update / (update @ update) == pytest.approx(1, abs=0.01), size


@pytest.mark.parametrize("kind", ["bf16", "fp8"])
def test_saving_and_model_merging_match_builtin_lora_loader(server, kind):
    """Saves after sampling, during which the LoRA ran unmerged."""
    name, variant = "z-image" + WIDE, VARIANTS["z-image"]
    file = (
        files.save_single_files(server, name)["model_name"]
        if kind == "bf16"
        else files.save_quantized_model(server, name, kind)[0]
    )
    path = (
        server.models_directory
        / "loras"
        / save_lora(server, f"{name}-mlp", create_lora_factors(server, name, r"\.w1"), "ai-toolkit")
    )
    baseline, other = (
        attach_sampling_config(
            load_transformer(server.models_directory / "diffusion_models" / file, variant, "fp32"),
            SamplingConfig(variant, variant.schedule),
        )
        for _ in range(2)
    )

    def get_saved_state(model):
        run_sampler(model)
        load_models_gpu([model], force_patch_weights=True)
        return {key: tensor.to("cpu").clone() for key, tensor in model.state_dict_for_saving().items()}

    plumbline, builtin = load_lora(baseline, path), load_lora_for_models(baseline, None, load_file(path), 1, 0)[0]
    plumbline_saved, builtin_saved, baseline_saved = map(get_saved_state, (plumbline, builtin, baseline))
    assert [
        key for key in builtin_saved if not torch.equal(plumbline_saved[key].float(), builtin_saved[key].float())
    ] == []
    assert any(not torch.equal(plumbline_saved[key].float(), baseline_saved[key].float()) for key in baseline_saved)
    for order_models in (lambda model: (model, other), lambda model: (other, model)):
        plumbline_latent, builtin_latent = (
            run_sampler(ModelMergeSimple().merge(*order_models(model), 0.3)[0]) for model in (plumbline, builtin)
        )
        assert compute_image_error(plumbline_latent, builtin_latent) <= PARITY_TOLERANCE


def test_merge_input_applies_only_to_its_lora_and_reaches_workers(server):
    name, variant = "z-image" + WIDE, VARIANTS["z-image"]
    path = server.models_directory / "diffusion_models" / files.save_quantized_model(server, name, "fp8_scaled")[0]
    base = attach_sampling_config(load_transformer(path, variant, "fp32"), SamplingConfig(variant, variant.schedule))
    file = save_lora(server, f"{name}-mlp", create_lora_factors(server, name, r"\.w1"), "ai-toolkit")
    model = base
    with mock.patch("comfyui_plumbline.nodes.lora.get_model_path", lambda *_: server.models_directory / "loras" / file):
        for strength, merge in ((0.25, False), (1, True), (0.5, False)):
            model = LoadLoraNode.execute(model, file, strength, merge=merge)[0]
    in_worker = deserialize_patches(base, serialize_patches(model))
    for patcher in (model, in_worker):
        remaining = unmerge_loras(patcher).patches
        assert remaining.keys() == model.patches.keys()
        assert all([strength for strength, *_ in patches] == [1] for patches in remaining.values())
        assert len(get_adapters(unmerge_loras(patcher))) == len(remaining)


def test_lora_header_length_does_not_change_latent(server):
    """The header length sets the tensors' memory alignment, and int8 amplifies rounding that depends on it."""
    name, loras = "z-image" + WIDE, server.models_directory / "loras"
    source = files.build_files_loader(
        server, name, model_name=files.save_quantized_model(server, name, "int8_convrot")[0]
    )
    tensors = load_file(loras / save_lora(server, f"{name}-small", create_lora_factors(server, name, size=0.01)))
    copies = [
        files.save_tensors(tensors, loras / f"noted-{length}.safetensors", note="x" * length) for length in (8, 16)
    ]
    assert torch.equal(*(server.run_job(source, JOB, patch=build_lora_patch(file)).latent for file in copies))


def test_dense_adapter_is_exact_on_quantized_layers(server):
    name, layer = "qwen-image-2.1" + WIDE, "transformer_blocks.0.img_mlp.out"
    file, dequantized = files.save_quantized_model(server, name, "fp8_scaled")
    delta = torch.randn(768, 2304, generator=torch.Generator().manual_seed(0)) / 100
    lora = build_lora_patch(
        files.save_tensors({f"{layer}.diff": delta}, server.models_directory / "loras" / "out-diff.safetensors")
    )
    image = server.run_job(files.build_files_loader(server, name, model_name=file), JOB, patch=lora).image
    assert (
        compute_image_error(
            image, generate_merged_reference(server, name, {f"{layer}.weight": delta}, base=dequantized)
        )
        <= PARITY_TOLERANCE
    )


@pytest.mark.parametrize(("strength", "steps"), [(1, 4), (0, 50)])
def test_lightning_lora_sets_schedule_steps_and_cfg(server, strength, steps):
    spy = server.create_spy()
    lora = build_lora_patch(
        save_lora(server, "Qwen-Image-Lightning-4steps-V1.0", create_lora_factors(server, "qwen-image")), strength
    )
    server.run_job("qwen-image", ImageJob(steps=0, cfg=0), patch=lambda graph, model: spy(graph, lora(graph, model)))
    assert len({call["sigma"] for call in spy.calls}) == steps
    assert not strength or [call["sigma"] for call in spy.calls] == pytest.approx([1, 0.9, 0.75, 0.5])


@pytest.mark.parametrize(("trained_for", "name"), [("z-image", "qwen-image"), ("qwen-image" + WIDE, "qwen-image")])
def test_lora_for_another_model_is_rejected(server, trained_for, name):
    file = save_lora(server, f"{trained_for}-kohya", create_lora_factors(server, trained_for))
    server.assert_rejected(f"{file} is a LoRA for another model", name, JOB, patch=build_lora_patch(file))


@pytest.mark.parametrize(
    "unmatched_key",
    [
        "transformer_blocks.9.attn.to_q.lora_A.weight",
        "transformer_blocks.1.attn.to_q.lora_B.weight",
        "transformer_blocks.0.attn.to_q.lora_magnitude_vector",
        "transformer_blocks.0.attn.to_q.lora_A.second.weight",
    ],
)
def test_error_lists_unmatched_keys(server, unmatched_key):
    tensors = {
        f"transformer_blocks.0.attn.{to}.lora_{ab}.weight": torch.zeros(shape)
        for to in ("to_q", "to_k")
        for ab, shape in (("A", (4, 384)), ("B", (384, 4)))
    }
    file = files.save_tensors(
        tensors | {unmatched_key: torch.zeros(4, 384)},
        server.models_directory / "loras" / f"{unmatched_key}.safetensors",
    )
    server.assert_rejected(
        f"match no weight in qwen-image: .*{unmatched_key}", "qwen-image", JOB, patch=build_lora_patch(file)
    )
