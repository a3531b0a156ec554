"""Each trainer's LoRA file format reproduces the weights that the trainer ran with."""

import copy
import json
import random
import re
from functools import cache
from types import SimpleNamespace

import comfy.lora
import pytest
import torch
from peft import get_peft_model_state_dict
from peft.utils.other import get_pattern_key
from safetensors.torch import load_file

from comfyui_plumbline.loading.checkpoint import read_checkpoint
from comfyui_plumbline.loading.files import load_files
from comfyui_plumbline.loading.lora import build_lora_deltas, load_lora_with_clip
from comfyui_plumbline.loading.pipeline import load_pipeline
from comfyui_plumbline.lora import peft_patterns
from comfyui_plumbline.lora.peft_patterns import MAX_GLOBS, LayerPatterns, UnsupportedPatternError
from comfyui_plumbline.lora.weight_adapters import ADAPTER_TYPES, apply_delta
from comfyui_plumbline.model_patches.attach import get_sampling_config
from comfyui_plumbline.utils.messages import WARNING_PREFIX, capture_messages
from comfyui_plumbline.verify.reference_pipeline import ImageJob, compute_relative_error, generate_reference_image
from harness import files
from harness.loras import build_lora_patch, create_lora_factors
from harness.server import FAMILIES, PARITY_TOLERANCE, WIDE, compute_image_error
from harness.trainers import LYCORIS, PEFT, attach_lycoris, attach_peft, measure_effective_weights

JOB = ImageJob(steps=2)
FUSED_21 = "qwen-image-2.1, fused"
ATTENTION = "layers.0.attention"
TO_Q = "transformer_blocks.0.attn.to_q"


def get_model_paths(server, names):
    directories = ("diffusion_models", "text_encoders", "vae")
    return [
        server.models_directory / directory / name for directory, name in zip(directories, names.values(), strict=True)
    ]


@pytest.fixture(scope="module")
def get_pipeline(server):
    @cache
    def load_cached(name):
        if name != FUSED_21:
            return load_pipeline(server.get_pipeline_directory(name), "fp32")
        return load_files(
            *get_model_paths(server, files.save_single_files(server, "qwen-image-2.1")), "qwen-image-2.1", "fp32"
        )

    yield load_cached
    load_cached.cache_clear()


@pytest.fixture
def apply_lora(get_pipeline, tmp_path):
    """A function that loads a LoRA from a path or tensors, and returns the weight changes under diffusers' keys."""

    def read_and_apply(name, lora, clip=False, stem="lora", strength=1.0, **metadata):
        path, pipeline = lora, get_pipeline(name)
        if isinstance(lora, dict):
            path = tmp_path / files.save_tensors(lora, tmp_path / f"{stem}.safetensors", **metadata)
        encoder = pipeline.clip.cond_stage_model if clip else None
        with capture_messages() as messages:
            deltas, clip_deltas = build_lora_deltas(
                read_checkpoint(path), path, get_sampling_config(pipeline.model).variant, pipeline.model.model, encoder
            )
        state = pipeline.model.model.state_dict()
        changes = {
            key.removeprefix("diffusion_model."): w for key, w in compute_changes(deltas, state, strength).items()
        }
        return SimpleNamespace(
            changes=to_diffusers_keys(changes, get_pipeline(name).model.model.diffusion_model),
            encoder=compute_changes(clip_deltas, encoder.state_dict()) if clip else None,
            messages="\n".join(messages),
            deltas=deltas,
        )

    return read_and_apply


def compute_changes(deltas, state, strength=1.0):
    after = {}
    for target, delta in deltas.items():
        key, rows = (target, None) if isinstance(target, str) else target
        if key.endswith(".config"):
            continue
        if not isinstance(delta, tuple):  # as a worker rebuilds it
            delta = ADAPTER_TYPES[type(delta).__name__](set(), delta.weights)
        weight = after[key] if key in after else state[key].float().clone()
        after[key] = comfy.lora.calculate_weight([(strength, delta, 1.0, rows, None)], weight, key)
    return {key: weight - state[key] for key, weight in after.items()}


def to_diffusers_keys(changes, transformer):
    zeros = {key: torch.zeros(()).expand(weight.shape) for key, weight in transformer.state_dict().items()}
    converted = files.convert_to_diffusers(zeros | changes)
    return {key: change for key, change in converted.items() if 0 not in change.stride() and change.any()}


def assert_changes_equal(changes, expected):
    assert changes.keys() == expected.keys() and expected
    assert max(compute_relative_error(changes[key], expected[key]) for key in expected) <= PARITY_TOLERANCE


def compute_trained_changes(trained, base_model):
    before = base_model.state_dict()
    changes = {key: weight - before[key] for key, weight in measure_effective_weights(trained, base_model).items()}
    return {key: change for key, change in changes.items() if change.abs().max() > 1e-5}


def build_lora_tensors(layer, down, up, alpha=None, names=("lora_down.weight", "lora_up.weight")):
    tensors = {f"{layer}.{names[0]}": down, f"{layer}.{names[1]}": up}
    return tensors if alpha is None else tensors | {f"{layer}.alpha": torch.tensor(float(alpha))}


def build_peft_tensors(layer, down, up):
    return build_lora_tensors(layer, down, up, names=("lora_A.weight", "lora_B.weight"))


def create_noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) / 10


DOWN, UP = create_noise(4, 384), create_noise(384, 4, seed=1)


# The trainers' formulas


@pytest.mark.parametrize("kind", LYCORIS)
def test_lycoris_file_matches_trained_weights(server, apply_lora, kind):
    """Covers a row range of a fused weight, and a non-square weight."""
    base_model = server.load_reference_pipeline("z-image").transformer
    trained, tensors = attach_lycoris(base_model, {f"{ATTENTION}.to_k": kind, "layers.1.adaLN_modulation.0": kind})
    expected = compute_trained_changes(trained, base_model)
    assert_changes_equal(apply_lora("z-image", tensors).changes, expected)
    assert_changes_equal(
        apply_lora("z-image", tensors, strength=-0.5).changes, {key: -0.5 * w for key, w in expected.items()}
    )


@pytest.mark.parametrize("kind", PEFT)
def test_peft_file_matches_trained_weights(server, apply_lora, tmp_path, kind):
    base_model = server.load_reference_pipeline("qwen-image").transformer
    trained = attach_peft(base_model, kind, [TO_Q, "to_k", "1.attn.to_v", "txt_in"])
    trained.save_pretrained(tmp_path)
    result = apply_lora("qwen-image", tmp_path / "adapter_model.safetensors")
    assert_changes_equal(result.changes, compute_trained_changes(trained.base_model.model, base_model))
    assert WARNING_PREFIX not in result.messages


@pytest.mark.parametrize(
    ("magnitude", "shape"),
    [("magnitude", (384,)), ("lora_magnitude_vector.weight", (384,)), ("dora_scale", (384, 1))],
    ids=["ai-toolkit", "onetrainer for diffusers", "onetrainer"],
)
def test_dora_magnitude_key_aliases(server, apply_lora, magnitude, shape):
    weight = server.load_reference_pipeline("qwen-image").transformer.get_submodule(TO_Q).weight
    magnitudes = 1 + create_noise(384, 1)
    tensors = build_peft_tensors(f"diffusion_model.{TO_Q}", DOWN, UP) | {
        f"diffusion_model.{TO_Q}.{magnitude}": magnitudes.view(shape)
    }
    expected = magnitudes * torch.nn.functional.normalize(weight + UP @ DOWN, dim=1) - weight
    assert_changes_equal(apply_lora("qwen-image", tensors).changes, {f"{TO_Q}.weight": expected})


def test_onetrainer_scaled_oft_equals_peft_oft_with_smaller_angles(apply_lora):
    angles, key = create_noise(48, 28), f"transformer.{TO_Q}.oft_R"
    scaled = {f"{key}.weight": angles * 2 * 7**0.5, f"{key}.scaled_oft": torch.tensor(True)}
    assert_changes_equal(
        apply_lora("qwen-image", scaled).changes, apply_lora("qwen-image", {f"{key}.weight": angles}, stem="p").changes
    )


def test_full_rank_delta_key_aliases(apply_lora):
    tensors = {
        f"diffusion_model.{ATTENTION}.to_q.lora_A.weight": UP @ DOWN,  # ai-toolkit's "fullrank"
        "lycoris_layers_0_attention_norm_q.w_norm": create_noise(128),
        "lycoris_all_final_layer_2-1_linear.diff_b": create_noise(64),
        "diffusion_model.x_pad_token.diff": create_noise(1, 384),
    }
    keys = f"{ATTENTION}.to_q.weight", f"{ATTENTION}.norm_q.weight", "all_final_layer.2-1.linear.bias", "x_pad_token"
    assert_changes_equal(apply_lora("z-image", tensors).changes, dict(zip(keys, tensors.values(), strict=True)))


@pytest.mark.parametrize("name", FAMILIES)
def test_all_lycoris_types_match_reference_image(server, name):
    pipeline = copy.copy(server.load_reference_pipeline(name))
    layers = [
        layer
        for layer in create_lora_factors(server, name, r"to_[qkv]|to_out|mlp\.[go]|net\.2|\.w2")
        if "context" not in layer
    ]
    assert len(layers) >= 12
    kinds = random.Random(name).sample(list(LYCORIS), len(LYCORIS))
    pipeline.transformer, tensors = attach_lycoris(pipeline.transformer, dict(zip(layers, kinds, strict=False)))
    file = files.save_tensors(tensors, server.models_directory / "loras" / f"{name}-lycoris.safetensors")
    expected = generate_reference_image(pipeline, JOB)
    assert (
        compute_image_error(server.run_job(name, JOB, patch=build_lora_patch(file)).image, expected) <= PARITY_TOLERANCE
    )
    assert compute_image_error(server.get_reference_image(name, JOB), expected) > 10 * PARITY_TOLERANCE


def test_peft_dora_on_transformer_and_text_encoder_matches_reference_image(server):
    name, pipeline, tensors, config = "z-image", copy.copy(server.load_reference_pipeline("z-image")), {}, {}
    for component, targets in {
        "transformer": ["to_q", "to_out.0", "w1"],
        "text_encoder": ["v_proj", "up_proj"],
    }.items():
        trained = attach_peft(getattr(pipeline, component), "dora", targets)
        setattr(pipeline, component, trained.base_model.model)
        tensors |= {k.replace("base_model.model", component): t for k, t in get_peft_model_state_dict(trained).items()}
        config |= {f"{component}.{key}": value for key, value in PEFT["dora"][1].items()}
    path = server.models_directory / "loras" / "both.safetensors"
    file = files.save_tensors(tensors, path, lora_adapter_metadata=json.dumps(config))
    expected = generate_reference_image(pipeline, JOB)

    def load_models(graph, connected=True):
        model, clip, vae = server.add_loader(graph, name)
        lora = graph.PlumblineLoadLora(model=model, lora_name=file, strength=1, **{"clip": clip} if connected else {})
        return lora[0], lora[1], vae

    assert compute_image_error(server.run_job(load_models, JOB).image, expected) <= PARITY_TOLERANCE
    model_only = server.run_job(name, JOB, patch=build_lora_patch(file))
    assert compute_image_error(model_only.image, expected) > 10 * PARITY_TOLERANCE
    assert "also trains the text encoder" in model_only.get_messages("PlumblineLoadLora")
    pipeline.text_encoder = server.load_reference_pipeline(name).text_encoder  # the loader's CLIP must be unmodified
    assert compute_image_error(model_only.image, generate_reference_image(pipeline, JOB)) <= PARITY_TOLERANCE
    server.assert_rejected("Connect its clip input", lambda graph: load_models(graph, connected=False), JOB)


# Key formats

PREFIXES = ["", "transformer.", "diffusion_model.", "model.diffusion_model.", "base_model.model.", "pipe.dit.", "unet."]
FLAT_PREFIXES = ["lora_unet_", "lora_unet__", "lora_transformer_", "lycoris_"]
FACTOR_SUFFIXES = [
    ("lora_A.weight", "lora_B.weight"),
    ("lora_A.default.weight", "lora_B.default.weight"),
    ("lora_A", "lora_B"),
    ("lora_down.weight", "lora_up.weight"),
    ("lora.down.weight", "lora.up.weight"),
    ("lora_linear_layer.down.weight", "lora_linear_layer.up.weight"),
]
FUSIONS = {
    "qwen-image": {"to_qkv": ("to_q", "to_k", "to_v"), "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj")},
    "qwen-image-2.1": {"gate_up": ("gate_layer", "proj"), "to_qkv": ("to_q", "to_k", "to_v")},
    "z-image": {"qkv": ("to_q", "to_k", "to_v"), "to_qkv": ("to_q", "to_k", "to_v")},
}


def randomize_key_format(layer_factors, family, rng):
    """Return an equivalent LoRA: each layer fused, split or both, and each copy with a random key format and alpha."""
    copies = list(layer_factors.items())
    for fused, parts in FUSIONS[family].items():
        for parent in [layer.removesuffix(parts[0]) for layer in layer_factors if layer.endswith(f".{parts[0]}")]:
            if rng.random() < 0.5:
                downs, ups = zip(*(layer_factors[parent + part] for part in parts), strict=True)
                dropped = [parent + part for part in parts if rng.random() < 0.7]
                copies = [(layer, factor_pair) for layer, factor_pair in copies if layer not in dropped]
                copies.append((parent + fused, (torch.cat(downs), torch.block_diag(*ups))))
    tensors, used_names = {}, set()
    for layer, (down, up) in copies + rng.sample(copies, 2):
        if family == "z-image" and rng.random() < 0.5:
            layer = layer.replace("to_out.0", "out").replace("all_x_embedder.2-1", "x_embedder")
        layer = rng.choice([layer, layer.replace(".to_", "._checkpoint_wrapped_module.to_"), f"_orig_mod.{layer}"])
        layer = rng.choice([rng.choice(PREFIXES) + layer, rng.choice(FLAT_PREFIXES) + layer.replace(".", "_")])
        alpha = rng.choice([None, 1, 2.5, 64])
        if layer not in used_names:
            tensors |= build_lora_tensors(
                layer, down, up * (len(down) / alpha if alpha else 1), alpha, rng.choice(FACTOR_SUFFIXES)
            )
        used_names.add(layer)
    return tensors


@pytest.mark.parametrize("name", [*FAMILIES, FUSED_21])
def test_random_key_formats_give_same_delta(server, apply_lora, name):
    family = name.partition(",")[0]
    layer_factors = create_lora_factors(server, family, r"(blocks|layers)\.1\.(att|img_mlp\.(gate|proj))")
    layer_factors |= {"all_x_embedder.2-1": (create_noise(4, 64), UP)} if family == "z-image" else {}
    expected = {f"{layer}.weight": up @ down for layer, (down, up) in layer_factors.items()}
    for seed in range(20):
        result = apply_lora(name, randomize_key_format(layer_factors, family, random.Random(seed)), stem=str(seed))
        assert_changes_equal(result.changes, expected)
        assert "different" not in result.messages


@pytest.mark.parametrize("name", [*FAMILIES, FUSED_21])
def test_every_diffusers_linear_layer_is_matched(server, apply_lora, name):
    weights = files.load_weights(server.get_pipeline_directory(name.partition(",")[0]) / "transformer")
    shapes = {key: weight.shape for key, weight in weights.items() if weight.ndim == 2 and key.endswith(".weight")}
    tensors = {}
    for key, (rows, columns) in shapes.items():
        tensors |= build_lora_tensors(
            "lora_unet_" + key.removesuffix(".weight").replace(".", "_"),
            create_noise(1, columns),
            create_noise(rows, 1),
        )
    assert apply_lora(name, tensors).changes.keys() == shapes.keys()


def test_duplicate_layers_with_orphan_alphas_are_applied_once(apply_lora):
    dotted, tensors = ("lora.down.weight", "lora.up.weight"), {}
    ups = {layer: create_noise(384, 4, seed=seed) for seed, layer in enumerate(["to_q", "to_k", "to_v", "to_out.0"])}
    for layer, up in ups.items():
        tensors |= build_lora_tensors(f"{ATTENTION}.{layer.replace('_', '.')}", DOWN, up, names=dotted)
        tensors[f"{ATTENTION}.{layer}.alpha"] = torch.tensor(2.0)
    tensors |= build_lora_tensors(f"{ATTENTION}.qkv", DOWN, torch.cat(list(ups.values())[:3]).bfloat16(), 2, dotted)
    result = apply_lora(
        "z-image", tensors | build_lora_tensors(f"{ATTENTION}.out", DOWN, ups["to_out.0"], names=dotted)
    )
    assert_changes_equal(result.changes, {f"{ATTENTION}.{layer}.weight": up @ DOWN / 2 for layer, up in ups.items()})
    assert result.messages == "2 layers are in the file twice, and are applied once"


@pytest.mark.parametrize(("layer", "copy", "rows"), [("to_q", "qkv", 1152), ("to_out.0", "out", 384)])
def test_differing_duplicates_prefer_diffusers_name_and_warn(apply_lora, layer, copy, rows):
    result = apply_lora(
        "z-image",
        build_lora_tensors(f"{ATTENTION}.{layer}", DOWN, UP)
        | build_lora_tensors(f"{ATTENTION}.{copy}", DOWN, create_noise(rows, 4)),
    )
    assert compute_relative_error(result.changes[f"{ATTENTION}.{layer}.weight"], UP @ DOWN) <= PARITY_TOLERANCE
    assert re.match(rf"{WARNING_PREFIX}.*two different copies.*attention\.{copy}\.", result.messages)


@pytest.mark.parametrize("kind", LYCORIS)
def test_fused_adapter_on_split_weights_is_exact_or_rejected(get_pipeline, apply_lora, kind):
    layer = "transformer_blocks.0.img_mlp.gate_up"
    weight = get_pipeline(FUSED_21).model.model.diffusion_model.get_submodule(layer).weight
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.copy_(weight)
    trained, tensors = attach_lycoris(torch.nn.ModuleDict({"it": linear}), {"it": kind}, prefix="")
    tensors = {layer + key.removeprefix("it"): tensor for key, tensor in tensors.items()}
    halves = (trained["it"](torch.eye(weight.shape[1])).T - weight).chunk(2)
    expected = {
        f"{layer.replace('gate_up', name)}.weight": w for name, w in zip(("gate_layer", "proj"), halves, strict=True)
    }
    divisible = kind not in ("dora-columns", "dokr-columns", "oft", "boft")
    assert_changes_equal(apply_lora("qwen-image-2.1" if divisible else FUSED_21, tensors).changes, expected)
    if not divisible:
        with pytest.raises(ValueError, match="cannot be divided"):
            apply_lora("qwen-image-2.1", tensors, stem="again")


@pytest.mark.parametrize(
    "layer_name",
    [
        "text_encoder.model.language_model.layers.0.self_attn.o_proj",
        "text_encoder.model.layers.0.self_attn.o_proj",
        "lora_te_model_language_model_layers_0_self_attn_o_proj",
        "lora_te1_layers_0_self_attn_o_proj",
        "text_encoders.qwen25_7b.transformer.model.layers.0.self_attn.o_proj",
        "base_model.model.model.language_model.layers.0.self_attn.o_proj",
    ],
)
@pytest.mark.parametrize("name", FAMILIES)
def test_text_encoder_layer_name_aliases(get_pipeline, apply_lora, name, layer_name):
    state = get_pipeline(name).clip.cond_stage_model.state_dict()
    (key,) = (key for key in state if key.endswith("layers.0.self_attn.o_proj.weight"))
    down, up = create_noise(4, state[key].shape[1]), create_noise(len(state[key]), 4)
    tensors = build_lora_tensors(layer_name, down, up, 2) | build_lora_tensors(
        "text_encoder.lm_head", down, create_noise(9, 4), 2
    )
    assert_changes_equal(apply_lora(name, tensors, clip=True).encoder, {key: up @ down / 2})
    with pytest.raises(ValueError, match="trains only the text encoder"):
        apply_lora(name, tensors, stem="alone")


@pytest.mark.parametrize("name", FAMILIES)
def test_every_text_encoder_linear_layer_is_matched(server, apply_lora, name):
    layers = server.load_reference_pipeline(name).text_encoder.named_modules()
    linear, tensors = {path: layer for path, layer in layers if isinstance(layer, torch.nn.Linear)}, {}
    for path, layer in linear.items():
        tensors |= build_lora_tensors(
            f"text_encoder.{path}", create_noise(1, layer.in_features), create_noise(layer.out_features, 1)
        )
    assert len(apply_lora(name, tensors, clip=True).encoder) == len(linear.keys() - {"lm_head"})


@pytest.mark.parametrize("stored", ["bf16", "fp8_scaled"])
def test_small_text_encoder_updates_are_preserved(server, tmp_path, stored):
    """Chains a low-rank and a full-rank delta. Each CLIP in the chain must apply only its own LoRAs."""
    name, layer = "z-image" + WIDE, "layers.0.self_attn.o_proj"
    weights = files.convert_text_encoder(name, files.load_weights(server.get_pipeline_directory(name) / "text_encoder"))
    weights = weights if stored == "bf16" else files.quantize_state_dict(weights, stored)[0]
    names = files.save_single_files(server, name) | {
        "clip_name": files.save_encoder(server, name, weights, f"{stored}-te.sft")
    }
    model, clip, _ = load_files(*get_model_paths(server, names), "z-image", "fp32")
    linear = next(module for path, module in clip.cond_stage_model.named_modules() if path.endswith(layer))
    x = create_noise(5, linear.in_features)
    down = create_noise(4, linear.in_features) / 100
    up = create_noise(linear.out_features, 4)
    clips = [clip]
    for stem, tensors in {"low": build_lora_tensors(layer, down, up), "whole": {f"{layer}.diff": up @ down}}.items():
        path = tmp_path / files.save_tensors(tensors, tmp_path / f"{stem}.safetensors")
        clips.append(load_lora_with_clip(model, clips[-1], path, 0.5)[1])

    def compute_output(clip):
        clip.load_model()
        return linear(x)

    for index in (2, 1, 2):
        assert (
            compute_relative_error(compute_output(clips[index]) - compute_output(clip), index / 2 * x @ (up @ down).T)
            <= 0.01
        )


def test_saved_text_encoder_includes_lora(server):
    name, layer = "z-image", "layers.0.self_attn.o_proj"
    before = files.load_weights(server.get_pipeline_directory(name) / "text_encoder")[f"{layer}.weight"]
    down, up, graph = create_noise(4, before.shape[1]), create_noise(len(before), 4), server.create_graph()
    file = files.save_tensors(
        build_lora_tensors(layer, down, up), server.models_directory / "loras" / "encoder.safetensors"
    )
    model, clip, _ = server.add_loader(graph, name)
    lora = graph.PlumblineLoadLora(model=model, clip=clip, lora_name=file, strength=1)
    graph.CLIPSave(clip=lora[1], filename_prefix="with-lora")
    server.client.run(graph.prompt)
    saved = load_file(next((server.client.base / "output").glob("with-lora*")))
    (after,) = (tensor for key, tensor in saved.items() if key.endswith(f"{layer}.weight"))
    assert compute_relative_error(after.float() - before.float(), up @ down) <= 0.02


@pytest.mark.parametrize(
    ("extra_tensors", "message"),
    [
        (build_lora_tensors(f"transformer.{TO_Q}", DOWN, -UP), "two different adapters"),
        (
            build_lora_tensors(TO_Q, DOWN, -UP, names=("lora_A.second.weight", "lora_B.second.weight")),
            "two different adapters",
        ),
        ({f"{TO_Q}.lora_up.weight": UP / 0}, "NaN or infinity"),
        ({f"{TO_Q}.alpha": torch.tensor(torch.nan)}, "NaN or infinity"),
        ({f"{TO_Q}.alpha": torch.ones(2)}, "match no weight"),
        ({f"{TO_Q}.lora_up.weight": UP.to(torch.int8)}, "match no weight"),
        ({f"{TO_Q}.lora_up.weight": UP[:, :3]}, "match no weight"),
        ({f"{TO_Q}.diff": UP @ DOWN}, "two different adapters"),
        ({f"{TO_Q}.lambda_layer": torch.ones(1, 4)}, "T-LoRA"),
        (build_lora_tensors("lora_te_layers_99_mlp_up_proj", DOWN, UP), "match no weight in this text encoder"),
    ],
)
def test_invalid_lora_is_rejected_with_cause(apply_lora, extra_tensors, message):
    with pytest.raises(ValueError, match=message):
        apply_lora(
            "qwen-image",
            build_lora_tensors(TO_Q, DOWN, UP)
            | build_lora_tensors(TO_Q.replace("to_q", "to_k"), DOWN, UP)
            | extra_tensors,
            clip=True,
        )


def test_fp8_factors_with_bundled_embeddings_and_kernel_config(apply_lora):
    down, up = DOWN.to(torch.float8_e4m3fn), UP.to(torch.float8_e4m3fn)
    config = torch.tensor(list(b'{"attention": "comfy_kitchen_int8"}'), dtype=torch.uint8)
    kernel = {"diffusion_model.transformer_blocks.0.attn.comfy_attention.config": config}
    result = apply_lora(
        "qwen-image", build_lora_tensors(TO_Q, down, up) | {"bundle_emb.word.qwen": create_noise(1, 8)} | kernel
    )
    assert_changes_equal(result.changes, {f"{TO_Q}.weight": up.float() @ down.float()})
    assert re.match(f"{WARNING_PREFIX}.*bundle_emb.word", result.messages)
    assert kernel.keys() <= result.deltas.keys() or "needs a newer ComfyUI" in result.messages


# Alpha from configs and metadata

CONFIG = {"peft_type": "LORA", "r": 4, "lora_alpha": 2, "target_modules": ["to_q"]}


@pytest.mark.parametrize(
    ("stem", "prefix", "sidecars", "scale", "warns"),
    [
        ("adapter_model", "", {"adapter_config": CONFIG}, 0.5, False),
        ("renamed", "base_model.model.", {"adapter_config": CONFIG}, 0.5, False),
        ("renamed", "base_model.model.", {"adapter_config": CONFIG | {"r": "4", "lora_alpha": "2.0"}}, 0.5, False),
        ("renamed", "transformer.", {"renamed": CONFIG}, 0.5, False),
        ("renamed", "base_model.model.", {"renamed": ["notes"], "adapter_config": CONFIG}, 0.5, False),
        (
            "adapter_model (1)",
            "",
            {"adapter_config (1)": CONFIG, "adapter_config": CONFIG | {"lora_alpha": 8}},
            0.5,
            False,
        ),
        ("renamed", "base_model.model.", {}, 1, True),
        ("adapter_model", "", {}, 1, True),
        ("renamed", "base_model.model.", {"adapter_config": CONFIG | {"r": 8}}, 1, True),
        ("renamed", "base_model.model.", {"adapter_config": CONFIG | {"target_modules": ["to_k"]}}, 1, True),
        ("by ai-toolkit", "diffusion_model.", {"adapter_config": CONFIG}, 1, False),
    ],
)
def test_peft_config_is_used_if_it_matches_and_warns_otherwise(
    apply_lora, tmp_path, stem, prefix, sidecars, scale, warns
):
    for name, content in sidecars.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content), "utf-8-sig")
    result = apply_lora("qwen-image", build_peft_tensors(prefix + TO_Q, DOWN, UP), stem=stem)
    assert_changes_equal(result.changes, {f"{TO_Q}.weight": scale * UP @ DOWN})
    assert (f"{WARNING_PREFIX}alpha = rank is assumed" in result.messages) == warns


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"lora_alpha": "two"}, "lora_alpha in .* is not a number"),
        ({"alpha_pattern": {"to_q": None}}, "alpha_pattern in .* is not a number"),
        ({"alpha_pattern": ["to_q"]}, "alpha_pattern in .* should map"),
        ({"alpha_pattern": {"to_q(": 1}}, r"alpha_pattern in .* cannot be read: 'to_q\('"),
        ({"alpha_pattern": {"(.*)*x": 1}}, "alpha_pattern in .* cannot be read"),
        ({"init_lora_weights": "pissa_niter_4"}, "also changed the base model"),
    ],
)
def test_unsupported_config_error_names_key(apply_lora, setting, message):
    with pytest.raises(ValueError, match=message):
        apply_lora("qwen-image", build_peft_tensors(TO_Q, DOWN, UP), lora_adapter_metadata=json.dumps(CONFIG | setting))


LAYERS = [
    f"transformer_blocks.{block}.{layer}"
    for block in (0, 1, 12, 59)
    for layer in ("attn.to_q", "attn.to_k", "attn.to_out.0", "img_mlp.net.0.proj", "attn.add_q_proj")
]


def test_pattern_matching_equals_peft():
    rng, matched = random.Random(0), 0
    generalizations = {
        r"\d+": [r"\d+", "[0-9]+", r"\d", "[0-3]", "(1|12)", ".*"],
        r"to_[qk]": ["to_[qk]", "to_.", "(?:to_q|to_v)", ".+"],
        r"\.(?=to_out|net|proj)": [r"\."],
        r"attn\b": [".*", r"(attn|img_mlp\.net)"],
    }

    def create_key():
        pattern = rng.choice(LAYERS).split(".", rng.randrange(4))[-1]
        for old, choices in generalizations.items():
            pattern = re.sub(old, lambda m, c=choices: rng.choice([m[0], rng.choice(c)]), pattern, count=1)
        return rng.choice(["", "", "^"]) + pattern + rng.choice(["", "", "$", "" if "(" in pattern else "|to_k"])

    for _ in range(300):
        keys = [create_key() for _ in range(3)]
        patterns = LayerPatterns({key: key for key in keys})
        for layer in LAYERS:
            assert patterns.get_value(f"base_model.model.{layer}", layer) == get_pattern_key(keys, layer)
            matched += get_pattern_key(keys, layer) != layer
    assert matched > 1000


def test_pattern_matching_cost_is_bounded(monkeypatch):
    globs = []
    monkeypatch.setattr(peft_patterns, "fnmatchcase", lambda _, glob: globs.append(glob))
    names = {f"transformer_blocks.{block}.attn.to_q": block for block in range(10_000)}
    patterns = LayerPatterns(names | {re.escape(name): 0 for name in names})
    assert (patterns.get_value("transformer.transformer_blocks.840.attn.to_q", None), globs) == (840, [])
    for oversized in (["(a|b)" * 40], [".*" * 10_000], [f"{block}.*" for block in range(MAX_GLOBS + 1)]):
        with pytest.raises(UnsupportedPatternError):
            LayerPatterns(dict.fromkeys(oversized))


def test_random_metadata_gives_finite_delta_or_value_error(get_pipeline, tmp_path, monkeypatch):
    rng, compiled, compile_, outcomes = random.Random(0), [], re._compile, set()
    monkeypatch.setattr(re, "_compile", lambda pattern, flags: compiled.append(pattern) or compile_(pattern, flags))
    model = get_pipeline("qwen-image").model
    fragments = [*r"()[]*+?|^$.\{}-", ".*", "(.*)*", "to_q", "attn", r"\d", "é", "\0"]
    keys = ["r", "lora_alpha", "alpha", "alpha_pattern", "rank_pattern", "use_rslora", "target_modules", "peft_type"]

    def create_text():
        return "".join(rng.choices(fragments, k=rng.randrange(6)))

    def create_value():
        values = [
            None,
            True,
            0,
            -1,
            4,
            4,
            4,
            "4",
            10**400,
            float("nan"),
            "LOKR",
            "OFT",
            create_text(),
            [create_text(), [], {}],
        ]
        return rng.choice([*values, *({create_text(): rng.choice(values) for _ in range(size)} for size in (1, 1, 3))])

    for seed in range(300):
        settings = {"lora_alpha": 2} | {key: create_value() for key in rng.sample(keys, 3)}
        config = rng.choice([json.dumps(settings)] * 8 + [create_text(), "[" * 100_000])
        metadata = {key: str(create_value()) for key in rng.sample([*keys, "ss_network_alpha", "ss_network_dim"], 2)}
        path = tmp_path / f"{seed}.safetensors"
        files.save_tensors(build_lora_tensors(TO_Q, DOWN, UP), path, lora_adapter_metadata=config, **metadata)
        try:
            (delta,) = build_lora_deltas(read_checkpoint(path), path, get_sampling_config(model).variant, model.model)[
                0
            ].values()
        except ValueError as error:
            assert path.name in str(error)
            outcomes.add("rejected")
        else:
            assert apply_delta(torch.zeros(384, 384), delta).isfinite().all()
            outcomes.add("applied")
    assert outcomes == {"rejected", "applied"}
    assert not any("(.*)*" in str(pattern) for pattern in compiled)
