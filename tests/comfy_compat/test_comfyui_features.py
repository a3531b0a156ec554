"""Features of the current ComfyUI release. A test is skipped on 0.30 if that lacks its feature."""

import json
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from comfy_server import PromptError
from comfyui_plumbline.comfy_compat.quantization import quantize_layer
from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.verify.files import FORMATS
from comfyui_plumbline.verify.reference_pipeline import ImageJob, generate_reference_image
from harness import files
from harness.loras import RANK, build_lora_patch, compute_deltas, create_lora_factors, override_weights, save_lora
from harness.releases import IS_CURRENT, requires_current
from harness.server import FAMILIES, PARITY_TOLERANCE, WIDE, compute_image_error, create_image

QWEN21 = "qwen-image-2.1"
TINY_JOB = ImageJob(size=Size(32, 32), steps=2)
EDIT_JOB = ImageJob(size=Size(256, 256), references=[create_image(256, 256)], steps=2)
INT8_ATTENTION_CONFIG = torch.tensor(list(json.dumps({"attention": "comfy_kitchen_int8"}).encode()), dtype=torch.uint8)

requires_qwen21 = requires_current("built-in Qwen-Image 2.1")
requires_w4a8 = requires_current("w4a8 format")
requires_attention_config = requires_current("attention kernel selection")


@pytest.fixture(autouse=True)
def undo_server_patches(server):
    yield
    server.run_probe("undo_patches")


def generate_reference_with_deltas(server, name, delta, base=None, job=TINY_JOB):
    with override_weights(server.load_reference_pipeline(name).transformer, base, delta):
        return generate_reference_image(server.load_reference_pipeline(name), job)


def split_across_two_workers(graph, model):
    return graph.PlumblineParallel(model=model, devices="cpu,cpu", split="sequence")


def remove_patches(graph, model):
    return graph.Unpatched(model=model)


@pytest.mark.parametrize(
    "distribute", [split_across_two_workers, lambda graph, model: model], ids=["two workers", "one device"]
)
def test_unmerged_lora_is_added_changed_and_removed(server, distribute):
    """A LoRA on quantized layers is unmerged, so ComfyUI sees no change. Modulation depends on the time embedder."""
    name, generator = "qwen-image", torch.Generator().manual_seed(0)
    file, dequantized = files.save_quantized_model(server, name, "fp8")
    lora_factors = create_lora_factors(server, name, r"\.attn\.")
    down, up = (torch.randn(shape, generator=generator) / 4 for shape in ((RANK, 384), (384, RANK)))
    lora_factors["time_text_embed.timestep_embedder.linear_2"] = down, up
    source = files.build_files_loader(server, name, model_name=file)
    lora = save_lora(server, f"{name}-time", lora_factors)
    errors = []
    for strength in (0, 1, 0.5, 0):

        def patch_model(graph, model, strength=strength):
            return distribute(graph, build_lora_patch(lora, strength)(graph, model) if strength else model)

        job = replace(TINY_JOB, seed=len(errors))  # a new seed bypasses ComfyUI's output cache
        expected = generate_reference_with_deltas(
            server, name, compute_deltas(lora_factors, strength), dequantized, job
        )
        errors.append(compute_image_error(server.run_job(source, job, patch=patch_model).image, expected))
    assert max(errors) <= PARITY_TOLERANCE, errors


def quantize_to_w4a8(server, path):
    """Return the w4a8 state dict of the file at `path`, and its dequantized weights."""
    server.run_probe("quantize_file", path=str(path), kind="w4a8")
    state_dict, dequantized = (load_file(f"{path}.{suffix}") for suffix in ("w4a8", "dequantized"))
    assert any(key.endswith("weight_s_rel") for key in state_dict)
    return state_dict, dequantized


@requires_w4a8
def test_w4a8_encoder_with_int8_embeddings_matches_reference(server):
    """The format of the released `qwen3vl_8b_w4a8`. Encoders dequantize before each matmul, so the result is exact."""
    encoders, embedding_layer = server.models_directory / "text_encoders", "model.language_model.embed_tokens"
    state_dict, dequantized = quantize_to_w4a8(server, encoders / files.save_single_files(server, QWEN21)["clip_name"])
    quant_config, options, _ = FORMATS["int8_convrot"]
    embeddings, dequantized[f"{embedding_layer}.weight"] = quantize_layer(
        embedding_layer, state_dict[f"{embedding_layer}.weight"], quant_config, **options
    )
    file = files.save_encoder(server, QWEN21, state_dict | embeddings, "qwen3vl_8b_w4a8.safetensors")
    with override_weights(server.load_reference_pipeline(QWEN21).text_encoder, dequantized):
        expected = generate_reference_image(server.load_reference_pipeline(QWEN21), EDIT_JOB)
    assert (
        compute_image_error(
            server.run_job(files.build_files_loader(server, QWEN21, clip_name=file), EDIT_JOB).image, expected
        )
        <= PARITY_TOLERANCE
    )
    assert compute_image_error(server.get_reference_image(QWEN21, EDIT_JOB), expected) > 5 * PARITY_TOLERANCE


@requires_w4a8
def test_w4a8_transformer_with_lora_matches_reference(server):
    """The w4a8 kernel quantizes activations to 8 bits, like the int8 kernel."""
    name, models = QWEN21 + WIDE, server.models_directory / "diffusion_models"
    state_dict, dequantized = quantize_to_w4a8(server, models / files.save_single_files(server, name)["model_name"])
    source = files.build_files_loader(
        server, name, model_name=files.save_tensors(state_dict, models / f"{name}_w4a8.safetensors")
    )
    lora_factors = create_lora_factors(server, name)
    image = server.run_job(
        source, TINY_JOB, patch=build_lora_patch(save_lora(server, f"{name}-whole", lora_factors))
    ).image
    with_lora, without_lora = (
        generate_reference_with_deltas(
            server, name, compute_deltas(lora_factors, on), files.convert_to_diffusers(dequantized)
        )
        for on in (1, 0)
    )
    assert compute_image_error(image, with_lora) < 0.02 < compute_image_error(image, without_lora)


def test_qwen21_preview_decoder_requires_latent_format(server):
    graph = server.create_graph()
    node = graph.PreviewDecoder(model=server.add_loader(graph, QWEN21)[0])
    assert server.client.run(graph.prompt)[node.id]["result"] == ["taeqi2_1_decoder" if IS_CURRENT else None]


def build_kernel_configs(family, prefix=""):
    module = "layers.{}.attention" if family == "z-image" else "transformer_blocks.{}.attn"
    return {f"{prefix}{module.format(index)}.comfy_attention.config": INT8_ATTENTION_CONFIG for index in range(2)}


def build_kernel_config_loader(server, family):
    tensors = files.convert_transformer(
        files.load_weights(server.get_pipeline_directory(family) / "transformer")
    ) | build_kernel_configs(family)
    file = files.save_tensors(tensors, server.models_directory / "diffusion_models" / f"{family}_kernel.safetensors")
    return files.build_files_loader(server, family, model_name=file)


@pytest.mark.parametrize("family", FAMILIES)
@requires_attention_config
def test_checkpoint_selects_attention_kernel(server, family):
    source = build_kernel_config_loader(server, family)
    server.run_probe("mock_int8_attention")
    assert (
        compute_image_error(server.run_job(source, TINY_JOB).image, server.get_reference_image(family, TINY_JOB))
        <= PARITY_TOLERANCE
    )
    assert server.run_probe("get_call_counts").get("int8_attention", 0) >= 2 * TINY_JOB.steps  # plus 2.1's prefill


@pytest.mark.parametrize("loader", ["PlumblineLoadLora", "LoraLoaderModelOnly"])
@requires_attention_config
def test_lora_selects_attention_kernel(server, loader):
    name, loras = "qwen-image", server.models_directory / "loras"
    lora_factors = create_lora_factors(server, name)
    tensors = load_file(loras / save_lora(server, f"{name}-whole", lora_factors)) | build_kernel_configs(
        name, "diffusion_model."
    )
    file = files.save_tensors(tensors, loras / "with-kernel.safetensors")
    server.run_probe("mock_int8_attention")
    image = server.run_job(
        name, TINY_JOB, patch=lambda graph, model: getattr(graph, loader)(model=model, lora_name=file)
    ).image
    assert (
        compute_image_error(image, generate_reference_with_deltas(server, name, compute_deltas(lora_factors)))
        <= PARITY_TOLERANCE
    )
    assert server.run_probe("get_call_counts").get("int8_attention", 0) == 2 * TINY_JOB.steps


@pytest.mark.parametrize("cause", ["--use-ck-attention", "file or LoRA that chooses"])
@requires_attention_config
def test_nan_error_names_int8_attention_kernel(server, cause):
    by_flag, name = cause.startswith("--"), "qwen-image"
    server.run_probe("set_flags", use_ck_attention=by_flag)
    server.run_probe("mock_int8_attention")
    with pytest.raises(PromptError, match=f"gave NaN.*{cause}"):
        server.run_job(
            name if by_flag else build_kernel_config_loader(server, name),
            TINY_JOB,
            patch=lambda graph, m: graph.Overflow(model=m),
        )


def build_builtin_qwen21_loader(server, name=QWEN21, **inputs):
    """Return a loader that takes the transformer from UNETLoader, and the CLIP and VAE from Plumbline."""

    def load_models(graph):
        _, clip, vae = server.add_loader(graph, name)
        model = graph.UNETLoader(unet_name=(files.save_single_files(server, name) | inputs)["model_name"])
        return graph.PlumblinePatchModel(model=model, variant=QWEN21), clip, vae

    return load_models


@pytest.mark.parametrize(
    "loader",
    [files.build_files_loader, pytest.param(build_builtin_qwen21_loader, marks=requires_qwen21)],
    ids=["plumbline", "builtin"],
)
def test_lora_applies_to_layer_with_fused_activation(server, loader):
    name = QWEN21 + WIDE
    file, dequantized = files.save_quantized_model(server, name, "fp8_scaled")
    lora_factors = create_lora_factors(server, name, r"img_mlp\.out")
    lora = build_lora_patch(save_lora(server, f"{name}-mlp-out", lora_factors))
    image = server.run_job(loader(server, name, model_name=file), TINY_JOB, patch=lora).image
    assert (
        compute_image_error(
            image, generate_reference_with_deltas(server, name, compute_deltas(lora_factors), dequantized)
        )
        <= PARITY_TOLERANCE
    )


@pytest.mark.parametrize("family", FAMILIES)
@requires_current("fast disk detection")
def test_fast_disk_is_set_on_every_component(server, family):
    server.client.request("/free", {"free_memory": True})  # so that the models are loaded again
    server.run_probe("mock_fast_storage")
    graph = server.create_graph()
    node = graph.FastDisk(**dict(zip(("model", "clip", "vae"), server.add_loader(graph, family), strict=True)))
    outputs = server.client.run(graph.prompt)[node.id]
    assert outputs["result"] == [True, True, True]
    assert outputs["dead"] == [0]  # a collected patcher in the loaded models breaks built-in ControlNets


def encode_with_builtin_node(server, graph, **vae):
    _, clip, _ = server.add_loader(graph, QWEN21)
    images = {"images.image_1": server.add_image(graph, EDIT_JOB.references[0])}
    return graph.TextEncodeQwenImage21(clip=clip, prompt=EDIT_JOB.prompt, resolution=0, **images, **vae)


@requires_qwen21
def test_builtin_encode_with_vae_matches_reference(server):
    positive = lambda graph: {  # noqa: E731
        "positive": encode_with_builtin_node(server, graph, vae=server.add_loader(graph, QWEN21)[2])
    }
    assert server.measure_error(QWEN21, EDIT_JOB, sampler=positive) <= PARITY_TOLERANCE


@requires_qwen21
def test_builtin_encode_without_vae_keeps_vision_tokens(server):
    graph = server.create_graph()
    without_vae, with_vae = graph.run_and_capture(
        encode_with_builtin_node(server, graph),
        encode_with_builtin_node(server, graph, vae=server.add_loader(graph, QWEN21)[2]),
    )
    assert without_vae["states"].shape[1] - with_vae["states"].shape[1] == (256 // 32) ** 2
    image = server.run_job(
        QWEN21, TINY_JOB, sampler=lambda graph: {"positive": encode_with_builtin_node(server, graph)}
    ).image
    assert compute_image_error(image, server.get_reference_image(QWEN21, TINY_JOB)) > 100 * PARITY_TOLERANCE


@pytest.mark.parametrize("job", [replace(TINY_JOB, cfg=3, negative_prompt="blur"), EDIT_JOB], ids=["guided", "edit"])
@requires_qwen21
def test_patched_builtin_qwen21_matches_reference(server, job):
    server.run_probe("count_prefix_cache_requests")
    assert (
        compute_image_error(
            server.run_job(build_builtin_qwen21_loader(server), job).image, server.get_reference_image(QWEN21, job)
        )
        <= PARITY_TOLERANCE
    )
    assert not server.run_probe("get_call_counts")  # only the built-in forward pass would fill that cache


@requires_qwen21
def test_unpatched_builtin_qwen21_matches_reference(server):
    """This validates it as the baseline for hooks and costs. Its second step reads its KV cache."""
    result = server.run_job(build_builtin_qwen21_loader(server), EDIT_JOB, patch=remove_patches)
    assert compute_image_error(result.image, server.get_reference_image(QWEN21, EDIT_JOB)) <= PARITY_TOLERANCE


def generate_reference_with_doubling(server, kind):
    """Generate the reference image with torch hooks that are equivalent to the `Amplify` patch `kind`."""
    blocks = server.load_reference_pipeline(QWEN21).transformer.transformer_blocks
    doubled = {"attn1_patch": [block.attn.to_v for block in blocks], "single_block": blocks, "replacement": blocks[:1]}

    def double_input(_, args, inputs):
        return args, inputs | {"hidden_states": 2 * inputs["hidden_states"]}

    with ExitStack() as hooks:
        if kind == "post_input":
            hooks.enter_context(blocks[0].register_forward_pre_hook(double_input, with_kwargs=True))
        for module in doubled.get(kind, ()):
            hooks.enter_context(module.register_forward_hook(lambda _, __, output: 2 * output))
        return generate_reference_image(server.load_reference_pipeline(QWEN21), EDIT_JOB)


@pytest.mark.parametrize("kind", ["post_input", "attn1_patch", "single_block", "replacement"])
@requires_qwen21
def test_builtin_qwen21_applies_model_patch_hooks(server, kind):
    expected = generate_reference_with_doubling(server, kind)
    assert compute_image_error(server.get_reference_image(QWEN21, EDIT_JOB), expected) > 10 * PARITY_TOLERANCE
    for engine in (lambda graph, model: model, remove_patches):

        def add_doubling_hook(graph, model, engine=engine):
            return graph.Amplify(model=engine(graph, model), kind=kind, gain=2)

        assert (
            compute_image_error(
                server.run_job(build_builtin_qwen21_loader(server), EDIT_JOB, patch=add_doubling_hook).image, expected
            )
            <= PARITY_TOLERANCE
        )


@pytest.mark.parametrize("family", ["qwen-image", pytest.param(QWEN21, marks=requires_qwen21), "z-image"])
def test_changed_builtin_block_signatures_have_no_effect(server, family):
    server.run_probe("change_signatures")
    source, job = build_builtin_qwen21_loader(server) if family == QWEN21 else family, replace(TINY_JOB, seed=1)
    assert (
        compute_image_error(server.run_job(source, job).image, server.get_reference_image(family, job))
        <= PARITY_TOLERANCE
    )
    with pytest.raises(PromptError, match="a_new_argument"):
        server.run_job(source, job, patch=remove_patches)


def test_text_stays_causal_when_attention_patch_drops_mask(server):
    assert (
        server.measure_error(QWEN21, TINY_JOB, patch=lambda graph, model: graph.MasklessAttention(model=model))
        <= PARITY_TOLERANCE
    )


def test_free_memory_leaks_no_tensors(server):
    def measure_retained_bytes(prompt, steps):
        server.run_job("qwen-image", replace(TINY_JOB, prompt=prompt, steps=steps))
        server.client.request("/free", {"free_memory": True})
        server.run_probe("loaded")  # ComfyUI frees its memory between prompts
        return server.run_probe("count_tensor_bytes")

    assert measure_retained_bytes("a fox", 2) >= measure_retained_bytes("a wolf", 3)
