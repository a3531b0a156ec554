"""A LoRA's configuration: PEFT's sidecar JSON file, and the `.config` tensors in the LoRA file."""

import json

import folder_paths
import pytest
import torch
from comfy.sd import load_lora_for_models

from comfyui_plumbline.cache.keys import inspect_patcher
from comfyui_plumbline.comfy_compat.patches import compute_model_key
from comfyui_plumbline.loading.detection import distilled
from comfyui_plumbline.loading.lora import load_lora
from comfyui_plumbline.loading.regional_lora import RegionalLoraFile
from comfyui_plumbline.nodes.guidance import RegionNode
from comfyui_plumbline.nodes.lora import LoadLoraNode
from comfyui_plumbline.parallel.workers.messages import MESSAGE_CODEC
from comfyui_plumbline.parallel.workers.transfer import deserialize_patches, serialize_patches
from comfyui_plumbline.utils.messages import WARNING_PREFIX, capture_messages
from harness import files
from harness.direct import create_noise, run_sampler
from harness.releases import IS_CURRENT, requires_current

LAYER = "transformer_blocks.0.attn.to_q"
MODULE = "diffusion_model.target_embeddings"
EMBEDDINGS = create_noise(2, 64)
CONFIG = json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 2, "note": "é"}, indent=2, ensure_ascii=False)

requires_module_configs = requires_current("ConfigurableModule")


@pytest.fixture
def model(pipelines):
    return pipelines.load_components("qwen-image-2.1").model


@pytest.fixture
def lora_directory(tmp_path, monkeypatch):
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "loras", ([str(tmp_path)], {".safetensors"}))
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})
    return tmp_path


def build_factors(model, prefix="diffusion_model."):
    layer = model.model.diffusion_model.get_submodule(LAYER)
    down, up = create_noise(4, layer.in_features), create_noise(layer.out_features, 4, seed=1)
    return {f"{prefix}{LAYER}.lora_A.weight": 0.1 * down, f"{prefix}{LAYER}.lora_B.weight": 0.1 * up}


def save_lora(tensors, directory, stem="anna"):
    return directory / files.save_tensors(tensors, directory / f"{stem}.safetensors")


@pytest.fixture
def peft_lora(model, lora_directory):
    """A PEFT LoRA in a directory that also holds another LoRA's adapter_config.json."""
    (lora_directory / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 8}))
    return save_lora(build_factors(model, "base_model.model."), lora_directory)


def load_alpha(model, path):
    ((patch,),) = load_lora(model, path).patches.values()
    return patch[1].weights[2]


@pytest.mark.parametrize("node", [LoadLoraNode, RegionNode])
@pytest.mark.parametrize("config_name", ["anna.json", "adapter_config.json"])
@pytest.mark.parametrize("lora_name", ["anna.safetensors", None])
def test_node_reruns_when_config_is_added_edited_or_removed(model, lora_directory, node, config_name, lora_name):
    save_lora(build_factors(model, "base_model.model."), lora_directory)
    config_path, missing = lora_directory / config_name, node.fingerprint_inputs(lora_name=lora_name)
    config_path.write_text(CONFIG, "utf-8")
    added = node.fingerprint_inputs(lora_name=lora_name)
    config_path.write_text(CONFIG.replace("2", "16"), "utf-8")
    assert missing != added != node.fingerprint_inputs(lora_name=lora_name)
    config_path.unlink()
    assert node.fingerprint_inputs(lora_name=lora_name) == missing


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_config_is_read_in_unicode_encodings(model, peft_lora, encoding):
    peft_lora.with_suffix(".json").write_text(CONFIG, encoding, newline="\r\n")
    assert load_alpha(model, peft_lora) == 2


@pytest.mark.parametrize(
    ("content", "line"),
    [
        (CONFIG.replace('"é"', '"é",').encode(), "[56]"),  # Python 3.13 reports the comma, earlier ones the brace
        (CONFIG.replace("2,", "2, // half").encode(), "4"),
        (CONFIG.replace("2,", "2, # half").encode("utf-16"), "4"),
        (CONFIG.replace('"r"', "'r'").encode(), "3"),
        (CONFIG.replace('"r"', "“r”").encode(), "3"),
        (CONFIG.encode("cp1252"), "5"),
        (CONFIG[:-2].encode(), "5"),
        (b"", "1"),
    ],
    ids=["trailing comma", "comment", "UTF-16 comment", "single quotes", "curly quotes", "ANSI", "truncated", "empty"],
)
def test_invalid_config_is_rejected_with_file_and_line(model, peft_lora, content, line):
    peft_lora.with_suffix(".json").write_bytes(content)
    with pytest.raises(ValueError, match=rf"anna\.json .*line {line}\b"):
        load_lora(model, peft_lora)
    with pytest.raises(ValueError, match=rf"anna\.json .*line {line}\b"):
        RegionalLoraFile(peft_lora, 1)(model, 0)


@pytest.mark.parametrize("settings", [{"r": 8, "lora_alpha": 2}, {"r": 4, "alpha": 2}, {"peft_type": "LORA"}])
def test_unusable_config_does_not_fall_back_to_another_loras_config(model, peft_lora, settings):
    peft_lora.with_suffix(".json").write_text(json.dumps(settings))
    with capture_messages() as messages:
        assert load_alpha(model, peft_lora) is None
    assert any(message.startswith(f"{WARNING_PREFIX}alpha = rank is assumed, since anna.json") for message in messages)


@pytest.mark.parametrize(
    "loaders", ["plumbline plumbline", "builtin builtin", "plumbline builtin", "builtin", "plumbline"]
)
def test_distilled_lora_applied_twice_warns(model, lora_directory, monkeypatch, loaders):
    """The graph always names the LoRA, as a disabled row of a multi-LoRA loader does."""
    tensors = build_factors(model)
    path = save_lora(tensors, lora_directory, "Qwen-Image-2.1-Lightning")
    monkeypatch.setattr(distilled, "find_third_party_loras", lambda _: [path.name])
    with capture_messages() as messages:
        for loader in loaders.split():
            is_builtin = loader == "builtin"
            model = load_lora_for_models(model, None, tensors, 1, 0)[0] if is_builtin else load_lora(model, path)
        assert distilled.resolve_sampling_config(model).distilled.steps == 4
    warnings = [message for message in messages if message.startswith(WARNING_PREFIX)]
    assert len(warnings) == len(loaders.split()) - 1
    assert all("distilled twice" in warning and path.stem in warning for warning in warnings)


@requires_module_configs
@pytest.mark.parametrize(("has_factors", "strength"), [(True, 1), (True, -0.5), (True, 0), (False, 1)])
def test_target_embeddings_equal_builtin_loader(model, tmp_path, has_factors, strength):
    tensors = (build_factors(model) if has_factors else {}) | {f"{MODULE}.config": EMBEDDINGS}
    actual = load_lora(model, save_lora(tensors, tmp_path), strength)
    expected = load_lora_for_models(model, None, tensors, strength, 0)[0]
    assert (MODULE in actual.object_patches) == (MODULE in expected.object_patches) == (strength != 0)
    assert torch.equal(run_sampler(actual), run_sampler(expected))
    assert torch.equal(run_sampler(actual), run_sampler(model)) == (strength == 0)


@requires_module_configs
@pytest.mark.parametrize("prefix", ["", "transformer.", "base_model.model."])
def test_module_config_accepts_trainer_prefixes(model, tmp_path, prefix):
    patched = load_lora(model, save_lora({f"{prefix}target_embeddings.config": EMBEDDINGS}, tmp_path))
    assert torch.equal(patched.object_patches[MODULE].weight, EMBEDDINGS)


@requires_module_configs
def test_module_configs_are_fingerprinted_and_serialized(model):
    kernel_module = "diffusion_model.transformer_blocks.0.attn.comfy_attention"
    kernel = torch.tensor(list(b'{"attention": "comfy_kitchen_int8"}'), dtype=torch.uint8)
    configs = [
        {MODULE: EMBEDDINGS},
        {MODULE: EMBEDDINGS.clone()},
        {MODULE: 2 * EMBEDDINGS},
        {MODULE: EMBEDDINGS, kernel_module: kernel},
    ]
    loras = [{f"{path}.config": tensor for path, tensor in config.items()} for config in configs]
    first, same, scaled, with_kernel = (load_lora_for_models(model, None, lora, 1, 0)[0] for lora in loras)
    assert compute_model_key(first) == compute_model_key(same)
    assert len(set(map(compute_model_key, (model, first, scaled, with_kernel)))) == 4
    assert inspect_patcher(with_kernel).weights_key == compute_model_key(with_kernel)
    rebuilt = deserialize_patches(model, MESSAGE_CODEC.unpack(MESSAGE_CODEC.pack(serialize_patches(with_kernel))))
    assert compute_model_key(rebuilt) == compute_model_key(with_kernel)


@requires_module_configs
@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        (f"{MODULE}.config", create_noise(2, 16), r"shape \(2, 16\).*\(targets, 64\)"),
        (f"{MODULE}.config", create_noise(64), r"shape \(64,\)"),
        (f"{MODULE}.config", EMBEDDINGS / 0, "NaN or infinity"),
        ("diffusion_model.img_in.config", EMBEDDINGS, "img_in.config.*has no such configurable module"),
        ("diffusion_model.transformer_blocks.0.attn.comfy_attention.config", torch.ones(2).byte(), "is invalid"),
    ],
)
def test_invalid_module_config_is_rejected(model, tmp_path, key, tensor, message):
    with pytest.raises(ValueError, match=message):
        load_lora(model, save_lora(build_factors(model) | {key: tensor}, tmp_path))


@pytest.mark.skipif(IS_CURRENT, reason="This ComfyUI has ConfigurableModule")
def test_target_embeddings_require_newer_comfyui(model, tmp_path):
    with pytest.raises(ValueError, match=r"target_embeddings\.config.*Update ComfyUI"):
        load_lora(model, save_lora(build_factors(model) | {f"{MODULE}.config": EMBEDDINGS}, tmp_path))


@requires_module_configs
def test_region_rejects_target_embeddings(model, tmp_path):
    path = save_lora(build_factors(model) | {f"{MODULE}.config": EMBEDDINGS}, tmp_path)
    with pytest.raises(ValueError, match=r"target_embeddings\.config.*Plumbline Load LoRA"):
        RegionalLoraFile(path, 1)(model, 0)
