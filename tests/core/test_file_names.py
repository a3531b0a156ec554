"""Variant and schedule detection from file names. The names are public, and their labels are model-generated."""

import cProfile
import json
import math
import pstats
import random

import pytest
import torch

from comfyui_plumbline.comfy_compat.quantization import convert_legacy_quantization
from comfyui_plumbline.core.distilled import find_schedule_by_name
from comfyui_plumbline.loading.checkpoint import read_checkpoint
from comfyui_plumbline.loading.detection.components import MODEL
from comfyui_plumbline.loading.detection.distilled import apply_lora_schedule, detect_distillation
from comfyui_plumbline.loading.detection.file_descriptions import describe_file
from comfyui_plumbline.loading.detection.variant import detect_sampling_config
from comfyui_plumbline.loading.split import extract_component
from comfyui_plumbline.model_patches.attach import attach_sampling_config
from comfyui_plumbline.models import ARCHITECTURES, VARIANTS
from comfyui_plumbline.sampling.schedule import resolve_schedule
from comfyui_plumbline.utils.checkpoint import Checkpoint
from comfyui_plumbline.utils.messages import capture_messages
from harness import files

# From ComfyUI's templates, wildminder/awesome-qwen-image, and the file names in public workflows.
PUBLIC_NAMES = {
    "qwen-image": """
        qwen_image_fp8_e4m3fn  qwen_image_2512_fp8_e4m3fn  qwen-image-Q4_K_S.gguf  qwen-image-2512-Q5_K_M.gguf
        qwen_image_distill_full_bf16  jibMixQwen_v60  jibMixQwen_v50_fp8  qwenUltimateRealism_v11
    """,
    "qwen-image-edit": "qwen_image_edit_fp8_e4m3fn  qwen_image_edit_bf16",
    "qwen-image-edit-2509": """
        qwen_image_edit_2509_fp8_e4m3fn  qwen_image_edit_2509_bf16  Qwen-Rapid-AIO-v5
        qwnImageEdit_v16Bf16  FireRed-Image-Edit-1.1-transformer  FireRed-Image-Edit-1.1-Q3_K_M.gguf
    """,
    "qwen-image-edit-2511": """
        qwen_image_edit_2511_fp8mixed  qwen_image_edit_2511_int8_convrot  qwen-image-edit-2511-Q8_0.gguf
        qwen_image_edit_2511_fp8_e4m3fn_scaled_lightning_comfyui  qwen-edit-2511_tint4  qwenImageEditRemix_v10
        Qwen-Rapid-NSFW-v23_Q8_0.gguf  Qwen-Rapid-AIO-SFW-v23
    """,
    "qwen-image-2.1": """
        qwen_image_2.1_int8_convrot  qwen_image_2.1_nvfp4_T2  qwen-image-2.1-UC-fp8
        qwen-image-2.1-Q5_K_M.gguf  qwen_image_2.1_bf16_Q4_1.gguf  qwen-image-2.1-step90000-INT8-ConvRot-comfy
        NoctQ_V4_int8_convrot  Qwen-Image-2.1-viggle-turbo-Q8_0.gguf
        Qwen-Image-2.1-viggle-turbo-v0.3-6step-int8_convrot  Qwen-Image-2.1-UltraFast-Q4_K.gguf
    """,
    "qwen-image-2.1-turbo": """
        qwen_image_2.1_turbo_int8_convrot  Qwen-Image-2.1-Turbo-INT8-ConvRot  Qwen-Image-2.1-Turbo-FP8
        qwen-image-2.1-turbo-NVFP4  qwen-image-2.1-turbo-Q5_K_S.gguf  Qwen-Image-2.1-Turbo-AD-Q4_K.gguf
        qwen_image_2.1_turbo_Q4_0.gguf
    """,
    "z-image": """
        z_image_bf16  z_image_int8_convrot  z-image-Q8_0.gguf  z_image_base_bf16  z_image_de_turbo_v1_bf16
        zimage_deturbo_w4a4  Z-Image-Base-8steps-White_Marble-AIO_v2-fp8  Juggernaut_Z_V1_Fast_FP16
    """,
    "z-image-turbo": """
        z_image_turbo_nvfp4  z_image_turbo-Q4_K_S.gguf  z_image_turbo_scaled_fp8_e4m3fn  zImageTurbo_turbo
        moodyRealMix_zitV7  moodyRealMix_ZIT_V7Global  moodyRealMix_zitV3_q4_k_m.gguf  ZIT-moodyProMix_zitV13_bf16
        bigLove_zt3  harukiMIX_zit2603  darkBeast30BF16INT8_dbzit9DIMRclaw
        2127ZImageAsianUtopian_v36TurboFFV
        zit_hswq_R32_r0.05_v1  cyberrealisticZImage_v50  gonzalomoZpop_v40  unstableRevolution_V2Fp16
    """,
}


def detect_config(variant, path, choice="auto", tensors=None, **metadata):
    """Return the sampling config of a file in the family of `variant`, and the logged messages."""
    with capture_messages() as messages:
        return detect_sampling_config(
            VARIANTS[variant].family, choice, Checkpoint(path, tensors or {}, metadata), path
        ), "\n".join(messages)


def detect_variant_name(variant, path, **evidence):
    try:
        return detect_config(variant, path, **evidence)[0].variant.name
    except ValueError as error:
        assert "Set variant to one of" in str(error)
        return None


def build_norm_weights(spread, depth=30):
    """Return Z-Image norm weights with the given `spread`. ComfyUI detects a spread under 0.42 as Turbo."""
    return {f"layers.{i}.ffn_norm1.weight": 1 + spread * torch.tensor([-1.0, 1.0]) for i in range(depth)}


def build_save_prompt(**loader):
    """Return the prompt JSON that ModelSave writes to a file's metadata."""
    nodes = [("UNETLoader", loader), ("ModelSave", {"model": ["0", 0]}), ("UNETLoader", {"unet_name": "2511.sft"})]
    return json.dumps({str(i): {"class_type": kind, "inputs": inputs} for i, (kind, inputs) in enumerate(nodes)})


TURBO, BASE = build_norm_weights(0.3), build_norm_weights(0.5)


def test_public_names_are_never_detected_as_wrong_variant(record_property):
    """The real files are unavailable, so Z-Image's norms are emulated, and no Edit file has 2511's marker."""
    labels = {name: variant for variant, names in PUBLIC_NAMES.items() for name in names.split()}
    weights = {"z-image": BASE, "z-image-turbo": TURBO}
    by_name = {name: detect_variant_name(variant, name) for name, variant in labels.items()}
    with_weights = {
        name: detect_variant_name(variant, name, tensors=weights.get(variant, {})) for name, variant in labels.items()
    }
    for method, detected in {"by name": by_name, "with weights": with_weights}.items():
        assert {name: variant for name, variant in detected.items() if variant not in (None, labels[name])} == {}
        record_property(method, f"{sum(map(bool, detected.values()))} of {len(labels)}")
    assert len(labels) >= 50
    assert sum(map(bool, with_weights.values())) >= 0.9 * len(labels)


@pytest.mark.parametrize(
    ("path", "evidence", "variant", "reason"),
    [
        ("z_image_turbo_bf16", {"title": "Z-Image"}, "z-image-turbo", "by its name"),
        ("dreamy", {"title": "Z-Image", "tensors": TURBO}, "z-image-turbo", "by its weights"),
        ("dreamy", {"title": "Z-Image"}, "z-image", "by its title"),
        ("dreamy", {"tensors": BASE}, "z-image", "by its weights"),
        ("ZIB\\photo\\dreamy", {}, "z-image", "by its directory"),
        ("Z-Image-Turbo/z_image_bf16", {"tensors": BASE}, "z-image", "by its weights and its name"),
        ("z_image_de_turbo", {"tensors": TURBO}, "z-image", "by its name"),
        ("z_image_bf16", {"tensors": build_norm_weights(0.1, depth=2)}, "z-image", "by its name"),
        ("edit_2509", {"tensors": {"__index_timestep_zero__": None}}, "qwen-image-edit-2511", "by its marker"),
        ("Edit 2509/myEditMix", {}, "qwen-image-edit-2509", "by its name and its directory"),
        ("Qwen-Image-Edit/transformer/diffusion_pytorch_model", {}, "qwen-image-edit", "by its name"),
        ("qwen_image_edit_fp8_scaled_lightning_4steps_v1.0 (1)", {}, "qwen-image-edit", "by its name"),
        (
            "mix",
            {"prompt": build_save_prompt(unet_name="edit_2509.sft")},
            "qwen-image-edit-2509",
            "by the files it was made",
        ),
        (
            "mix",
            {"prompt": build_save_prompt(unet_name="a.sft", variant="qwen-image-edit")},
            "qwen-image-edit",
            "by the files",
        ),
        ("myEdit", {"ss_sd_model_name": "Qwen/Qwen-Image-Edit-2509"}, "qwen-image-edit-2509", "by its name and the"),
        ("models--Qwen--Qwen-Image-Edit/snapshots/" + "0a" * 20, {}, "qwen-image-edit", "by its name"),
        ("dreamy", {"tensors": build_norm_weights(0.1, depth=2)}, "z-image-turbo", "by its weights"),
        ("mix_20251130_collectorsEdition", {}, "qwen-image", "as nothing points to another"),
    ],
)
def test_highest_confidence_evidence_decides_and_is_logged(path, evidence, variant, reason):
    assert detect_config(variant, path, **evidence)[1].startswith(f"{variant} is chosen {reason}")


@pytest.mark.parametrize(
    ("variant", "path", "evidence", "message"),
    [
        ("z-image", "dreamy", {}, "nothing in it says which"),
        ("z-image", "base_turbo_mix", {"tensors": TURBO}, "by its name it is z-image, and by its name it is z-"),
        ("z-image", "z_image_bf16", {"tensors": TURBO}, "by its weights it is z-image-turbo"),
        ("z-image", "dreamy_zib", {"title": "Dreamy Turbo"}, "by its title it is z-image-turbo"),
        ("qwen-image", "edit_2509_2511_mix", {}, "one of: qwen-image-edit-2509, qwen-image-edit-2511."),
        ("qwen-image", "qwen_image_edit_v2", {}, "one of: qwen-image-edit, qwen-image-edit-2509"),
    ],
)
def test_missing_or_conflicting_evidence_raises(variant, path, evidence, message):
    with pytest.raises(ValueError, match=message):
        detect_config(variant, path, **evidence)


def test_explicit_variant_overrides_detection():
    sampling_config, messages = detect_config("z-image", "z_image_turbo_bf16", choice="z-image")
    assert sampling_config.variant.name == "z-image"
    assert "auto would choose z-image-turbo" in messages


def test_official_name_is_detected_in_any_spelling():
    choose = random.Random(0).choice
    for variant in [*VARIANTS] * 60:
        parts = [choose([str.lower, str.upper, str.title])(part) for part in variant.split("-")]
        parts += choose([[], ["bf16"], ["fp8", "e4m3fn"], ["INT8", "ConvRot"], ["Q4", "K", "M"], ["nvfp4", "(2)"]])
        name = choose(["_", "-", " ", "\u00a0"]).join(parts) + choose([".safetensors", ".SFT", ".gguf", ""])
        assert detect_variant_name(variant, choose(["", "mine/", "new\\"]) + name) == variant, name


KEYS = ["modelspec.title", "name", "base_model", "ss_sd_model_name", "prompt", "config", "_quantization_metadata"]
LOOP = {"1": {"class_type": "ModelSave", "inputs": {"model": ["1", 0]}}}
CHAIN = {
    str(i): {"class_type": "ModelSave", "inputs": {"model": [str(i + 1), 0], "a": f"{i}.sft"}} for i in range(20000)
}
TEXTS = [
    *("", "null", "[]", "NaN", "(.*)*x", "to_q(", "\0", "rapid aio " * 10**6, "1" * 10**7, "[" * 10**6, "/" * 10**6),
    *map(
        json.dumps, [LOOP, CHAIN, {"1": None}, {"1": {"class_type": "ModelSave", "inputs": 1}}, {"zero_cond_t": "no"}]
    ),
    *map(json.dumps, [{"layers": []}, {"layers": {"img_in": 7}}, {"layers": {str(i): {} for i in range(10**5)}}]),
]


def test_metadata_parsing_has_bounded_call_count(tmp_path):
    """Detection returns a variant or raises a short error that names the file. Each text is tried under each key."""
    texts = random.Random(0).sample(TEXTS, len(TEXTS))
    for rotation in range(len(texts)):
        metadata = {key: texts[(rotation + i) % len(texts)] for i, key in enumerate(KEYS)}
        for keys in (KEYS, KEYS[:-1]):
            files.save_tensors(
                {"img_in.weight": torch.ones(2, 2)}, tmp_path / "a.sft", **{key: metadata[key] for key in keys}
            )
            with cProfile.Profile() as profile:
                try:
                    file = read_checkpoint(tmp_path / "a.sft")
                    detect_sampling_config(VARIANTS["qwen-image"].family, "auto", file, file.name)
                    convert_legacy_quantization(extract_component(file, MODEL))
                except ValueError as error:
                    assert "a.sft" in str(error) and len(str(error)) < 400
            assert pstats.Stats(profile).total_calls < 2_000_000  # the texts have up to ten million characters


def build_dynamic_shift(nodes):
    """Shift `nodes` by token count, like viggle_turbo.py, and like diffusers for Pruna's v0.2 and 2.1's Lightning."""

    def compute_sigmas(tokens):
        shift = math.exp(0.5 + 0.4 * (tokens - 256) / (8192 - 256))
        return [shift / (shift + 1 / node - 1) for node in nodes]

    return compute_sigmas


def build_constant_shift(shift, steps):
    return lambda _: [shift / (shift + steps / remaining - 1) for remaining in range(steps, 0, -1)]


def stretch_to_terminal(last, sigmas):
    return lambda tokens: [1 - (1 - sigma) * (1 - last) / (1 - sigmas(tokens)[-1]) for sigma in sigmas(tokens)]


def build_fixed_sigmas(*sigmas):
    return lambda _: sigmas


def get_uniform_sigmas(steps):
    return [remaining / steps for remaining in range(steps, 0, -1)]


AUTHOR_SIGMAS = {
    "qwen-image": {
        "Qwen-Image-Lightning-8steps-V2.0-bf16": build_constant_shift(3, 8),
        "Qwen-Image-Edit-2509/Qwen-Image-Edit-2509-Lightning-4steps-V1.0-bf16": build_constant_shift(3, 4),
        "Wuli-Qwen-Image-2512-Turbo-LoRA-4steps-V3.0-bf16": build_constant_shift(2.5, 4),
        "Wuli-Qwen-Image-2512-Turbo-LoRA-2steps-V1.0-bf16": build_fixed_sigmas(1, 0.7155),
        "qwen_image_edit_2511_fp8_e4m3fn_scaled_lightning_comfyui": build_constant_shift(3, 4),
        "Qwen-Image-Flash": build_constant_shift(3, 4),
        "Qwen-Image-Distill-LoRA/model": stretch_to_terminal(0.02, build_dynamic_shift(get_uniform_sigmas(15))),
    },
    "z-image": {
        "Z-Image-Fun-Lora-Distill-8-Steps": build_constant_shift(6, 8),
        "Z-Image-Fun-Lora-Distill-4-Steps-2602-ComfyUI": build_constant_shift(6, 4),
    },
    "qwen-image-2.1": {
        "Qwen-Image-2.1-viggle-turbo-v0.3-6step-lora-r128": build_dynamic_shift([1, 0.9375, 0.875, 0.75, 0.5, 0.25]),
        "qwen_image_2.1_viggle_turbo_v0.2.1_r256_comfy": build_dynamic_shift([1, 0.9375, 0.875, 0.75, 0.5, 0.25]),
        "Qwen-Image-2.1-viggle-turbo-v0.2-5step-lora-r256": build_dynamic_shift([1, 0.875, 0.75, 0.5, 0.25]),
        "Qwen-Image-2.1-viggle-turbo-4step-lora-r64": build_dynamic_shift(get_uniform_sigmas(4)),
        "Qwen-Image-2.1-viggle-turbo/peft_v0.3/adapter_model": build_dynamic_shift([1, 0.9375, 0.875, 0.75, 0.5, 0.25]),
        "p_qwen_image_2.1_8step_v0.1": build_fixed_sigmas(
            1, 0.933333, 0.857143, 0.769231, 0.666667, 0.545455, 0.4, 0.222222
        ),
        "p_q_image_2.1_5_steps_v0.1": build_fixed_sigmas(1, 0.94, 0.857143, 0.666667, 0.4),
        "p_q_image_2.1_6_steps_upsampled_v0.2": build_dynamic_shift([1, 0.925, 0.85, 0.625, 0.375, 0.125]),
        "Qwen-Image-2.1-Fun-Acc-4Step": build_fixed_sigmas(1, 0.916987, 0.786158, 0.549491),
        "Qwen-Image-2.1-Lightning/pytorch_lora_weights": build_dynamic_shift(get_uniform_sigmas(4)),
        "qwen_image_21_lightning_v2_rl_4steps_lora_rank64": build_fixed_sigmas(1, 0.95418, 0.89508, 0.704534),
        "Qwen-Image-2.1-DMD2-2steps/pytorch_lora_weights_v1_5": build_fixed_sigmas(1, 0.5),
        "Wuli-Qwen-Image-2.1-Turbo-4step-bf16": build_fixed_sigmas(1, 0.917701, 0.787999, 0.553369),
        "Qwen-Image-2.1-6NFE-Distill": stretch_to_terminal(0.4, build_dynamic_shift(get_uniform_sigmas(6))),
        "qwen_image_2.1_turbo_lora_avg_rank_178_bf16": build_fixed_sigmas(
            1, 0.978453, 0.95418, 0.926626, 0.89508, 0.845148, 0.704534, 0.414568
        ),
    },
}


def detect_lora_schedule(variant, path, is_lora=True):
    with capture_messages() as messages:
        return detect_distillation(VARIANTS[variant], path, {}, is_lora).resolve_schedule(), "\n".join(messages)


@pytest.mark.parametrize("variant", AUTHOR_SIGMAS)
def test_distilled_sigmas_match_authors_at_three_sizes(variant):
    schedules = []
    for name, expected in AUTHOR_SIGMAS[variant].items():
        schedule, messages = detect_lora_schedule(variant, f"{name}.safetensors", is_lora="Flash" not in name)
        assert (schedule.cfg, messages) == (1, ""), name
        for side in (512, 1024, 2048):
            tokens = (side // 16) ** 2
            assert schedule.compute_sigmas(schedule.steps, tokens).tolist() == pytest.approx(
                [*expected(tokens), 0], abs=2e-6
            )
        assert (
            find_schedule_by_name(
                ARCHITECTURES[VARIANTS[variant].family].file_name_rules, schedule.name, schedule.steps
            )
            == schedule
        )
        schedules.append((schedule.name, schedule.scheduler, schedule.fixed_sigmas))
    for rule in ARCHITECTURES[VARIANTS[variant].family].file_name_rules:
        assert (
            rule.source is None
            or (rule.schedule.name, rule.schedule.scheduler, rule.schedule.fixed_sigmas) in schedules
        )


def test_viggle_extra_steps_are_inserted_at_high_sigmas():
    schedule, _ = detect_lora_schedule("qwen-image-2.1", "viggle-turbo-6step")
    expected = build_dynamic_shift([1, 0.9583, 0.9167, 0.875, 0.75, 0.5, 0.25])(4096)
    assert schedule.compute_sigmas(7, 4096).tolist() == pytest.approx([*expected, 0], abs=1e-4)


@pytest.mark.parametrize(
    ("variant", "name", "steps"),
    [
        ("z-image", "zib_fast_6steps_1024", 6),
        ("z-image", "zib_distill_lora", 8),
        ("z-image", "zimage_lightning", 8),
        ("z-image", "ZImageLightning4-step", 4),
        ("z-image", "Z-Image-Fun-Lora-Distill-4-Steps-2603-ComfyUI", 4),
        ("z-image", "ZIB-Image-Fun-Lora-Distill-2603_UDCAI_ComfyUI", 8),
        ("qwen-image-2.1", "Qwen-Image-2.1-sarvam-tez-2step-lora-r256", 2),
        ("qwen-image-2.1", "Qwen-Image-2.1-Sarvam-Tez/pytorch_lora_weights", 2),
        ("qwen-image-2.1", "Qwen-Image-2.1-UltraFast/adapter/adapter_model", 8),
        ("qwen-image-2.1", "p_qwen_image_2.1_3step_v0.3", 3),
        ("qwen-image-edit-2511", "千问编辑8步加速", 8),
    ],
)
def test_unknown_sigmas_use_step_count_and_cfg_1_with_warning(variant, name, steps):
    schedule, messages = detect_lora_schedule(variant, name)
    assert (schedule.steps, schedule.cfg) == (steps, 1)
    assert messages.startswith("Warning: ") and f"{steps} steps" in messages


@pytest.mark.parametrize(
    ("variant", "name"),
    [
        ("qwen-image", "qwen_lightning_storm_style"),
        ("qwen-image", "lightning"),
        ("qwen-image", "lightning/portrait"),
        ("qwen-image", "qwen/lightning"),
        ("qwen-image", "lightning_bolts_3000steps"),
        ("qwen-image", "qwen_image_flash_photography"),
        ("qwen-image", "whisky_distillery"),
        ("qwen-image", "portrait_epoch10_step500"),
        ("qwen-image", "portrait_v2_steps_final"),
        ("qwen-image", "anna_lr1e-4_steps3k"),
        ("qwen-image", "anna_r16_step1024"),
        ("qwen-image", "anna_16_steps_1024"),
        ("qwen-image", "anna_12steps500"),
        ("qwen-image", "qwen_rapid_fire"),
        ("qwen-image", "fast/fast_cars"),
        ("qwen-image-2.1", "qwen_2_1_step_2000"),
        ("qwen-image-2.1", "anime_qwen21_turbo_lora"),
        ("z-image", "z_image_turbo_pixel_art"),
        ("z-image-turbo", "portrait_8steps"),
        ("z-image-turbo", "Z-Image-Fun-Lora-Distill-8-Steps"),
    ],
)
def test_ordinary_lora_sets_no_schedule(variant, name):
    assert detect_lora_schedule(variant, name) == (None, "")


@pytest.mark.parametrize(
    ("variant", "name", "expected"),
    [
        ("z-image", "Z-Image-Base-8steps-AIO", "z-image, few-step in 8 steps"),
        ("z-image", "z_image_turbo_8steps_distilled", "z-image-turbo"),
        ("z-image", "zimage_dedistilled", "z-image"),
        ("qwen-image-2.1", "qwen_image_2.1_turbo_distilled", "qwen-image-2.1-turbo"),
        ("qwen-image", "Qwen-Rapid-AIO-v23", "qwen-image-edit-2511, Rapid in 4 steps"),
        (
            "qwen-image-2.1",
            "Qwen-Image-2.1-viggle-turbo-v0.3-6step-Q8_0.gguf",
            "qwen-image-2.1, Viggle Turbo in 6 steps",
        ),
        ("qwen-image", "Qwen-Rapid-NSFW-v23_Q8_0.gguf", "qwen-image-edit-2511, Rapid in 4 steps"),
        ("qwen-image", "v11.4_Qwen-Rapid-SFW-Q4_K.gguf", "qwen-image-edit-2509, Rapid in 4 steps"),
        ("qwen-image", "FireRed-Image-Edit-1.1-transformer", "qwen-image-edit-2509"),
        ("z-image", "Juggernaut_Z_V1_Fast_FP16", "z-image, few-step in 4 steps"),
        ("z-image", "Juggernaut-Z-Image-Fast/transformer/model_fp8", "z-image, few-step in 4 steps"),
        ("qwen-image-2.1", "Qwen-Image-2.1-viggle-turbo/v0.3-6step-int8", "qwen-image-2.1, Viggle Turbo in 6 steps"),
        ("qwen-image-2.1", "Qwen-Image-2.1-viggle-turbo-Q8_0.gguf", "qwen-image-2.1, Viggle Turbo in 4 steps"),
        ("qwen-image-2.1", "qwen_image2.1_turbo_5Steps_int8_convrot_v3", "qwen-image-2.1-turbo, few-step in 5 steps"),
    ],
)
def test_merged_checkpoint_gets_schedule_of_its_lora(variant, name, expected):
    assert str(detect_config(variant, name)[0]) == expected


def test_second_distilled_lora_replaces_schedule_with_warning():
    first = detect_config("qwen-image", "qwen_image_lightning_8steps")[0]
    with capture_messages() as messages:
        name = "Qwen-Image-Lightning-4steps-V1.0"
        assert (
            apply_lora_schedule(first, name, detect_distillation(first.variant, name, {}, is_lora=True)).distilled.steps
            == 4
        )
    assert messages[0].startswith("Warning: The model is already qwen-image, lightning in 8 steps")


def test_training_settings_are_not_parsed_as_sampling_steps():
    choose = random.Random(0).choice
    settings = ["lr1e-4", "5e-5", "1e4", "r16", "rank_8", "dim4", "a1", "alpha-16", "ep12", "epoch 3", "bs2", "v1.5"]
    counts = ["steps3k", "step1024", "Step512", "steps_2048", "step-00500", "steps 1.5k", "3000steps", "2k_steps"]
    for _ in range(400):
        parts = ["anna", choose([*settings, "bf16"]), choose(counts)]
        assert detect_lora_schedule("qwen-image", name := choose("_- ").join(parts)) == (None, ""), name
        parts.insert(choose([1, 2, 3]), choose(["8steps", "8Step", "8NFE"]))
        assert detect_lora_schedule("qwen-image", name := choose("_- ").join(parts))[0].steps == 8, name


@pytest.mark.parametrize(
    ("variant", "path", "is_lora", "reason"),
    [
        (
            "qwen-image-2.1-turbo",
            "Qwen-Image-2.1-viggle-4-steps-turbo/qwen_image_2.1_turbo_Q8_0",
            False,
            "its directory",
        ),
        ("qwen-image", "Lightning\\new\\dreamy", False, "its directory, Lightning"),
        ("qwen-image", "Qwen-Image-Lightning-8steps/final", True, "its directory"),
        ("z-image", "dreamyZIB_v2Fast", False, 'the word "fast"'),
        ("qwen-image", "jibMix_Hyper_fp8", False, 'the word "hyper"'),
        ("qwen-image", "TwinFlow-Qwen-Image", False, 'the word "twin flow"'),
        ("z-image", "z_image_turbo_lora_rank_64", True, 'the word "turbo"'),
        ("qwen-image", "hyperRealism_fp8_e4m3fn_fast", False, None),
        ("z-image-turbo", "Distilled/dreamy_fast", False, None),
        ("z-image", "z_image_de_turbo", False, None),
    ],
)
def test_possibly_distilled_file_warns(variant, path, is_lora, reason):
    schedule, messages = detect_lora_schedule(variant, path, is_lora)
    assert schedule is None
    assert (
        (messages.startswith("Warning: ") and f"may be a few-step model, by {reason}" in messages)
        if reason
        else not messages
    )


def test_name_rules_list_only_variants_of_same_transformer():
    """Layered shares Qwen-Image's transformer and name rules."""
    for architecture in ARCHITECTURES.values():
        architectures = {
            ARCHITECTURES[VARIANTS[name].family] for rule in architecture.file_name_rules for name in rule.variants
        }
        assert {other.build_runner for other in architectures} == {architecture.build_runner}


@pytest.mark.parametrize(
    ("variant", "name"),
    [
        ("qwen-image", "qwen_image_lightning_8steps"),
        ("qwen-image-2.1", "Qwen-Image-2.1-Lightning"),
        ("qwen-image-2.1", "Qwen-Image-2.1-Lightning-v2-RL"),
        ("qwen-image-2.1", "renamed_4steps"),
    ],
)
def test_lightning_choice_matches_auto_sigmas(pipelines, variant, name):
    model = attach_sampling_config(pipelines.load_components("qwen-image-2.1").model, detect_config(variant, name)[0])
    auto, chosen = (resolve_schedule(model, choice)[1] for choice in ("auto", "lightning"))
    assert torch.equal(auto.compute_sigmas(auto.steps, 4096), chosen.compute_sigmas(chosen.steps, 4096))


def apply_distilled_loras(sampling_config, *names):
    """Return the warnings from applying LoRAs with these names."""
    with capture_messages() as messages:
        for name in names:
            sampling_config = apply_lora_schedule(
                sampling_config, name, detect_distillation(sampling_config.variant, name, {}, is_lora=True)
            )
    return [message for message in messages if message.startswith("Warning: ")]


@pytest.mark.parametrize(
    ("model_name", "lora_names"),
    [
        ("qwen_image", ["Qwen-Image-Lightning-4steps-V1.0"] * 2),
        ("qwen_image", ["Qwen-Image-Lightning-4steps-V1.0", "Qwen-Image-Lightning-4steps-V2.0-bf16"]),
        ("qwen_image_lightning_4steps", ["Qwen-Image-Lightning-4steps-V1.0"]),
    ],
)
def test_second_distillation_with_same_schedule_warns(model_name, lora_names):
    (warning,) = apply_distilled_loras(detect_config("qwen-image", model_name)[0], *lora_names)
    assert "distilled twice" in warning and lora_names[-1] in warning


@pytest.mark.parametrize(
    ("variant", "lora_name", "trained_for"),
    [
        ("qwen-image-edit-2511", "Qwen-Image-Lightning-4steps-V2.0-bf16", "qwen-image"),
        ("qwen-image-edit-2511", "lightning\\QwenImage_lightning_8steps_lora (1)", "qwen-image"),
        ("qwen-image-edit-2511", "Qwen-Image-2512-Lightning-4steps-V1.0-fp32", "qwen-image"),
        ("qwen-image-edit-2511", "Qwen-Image-Edit-2509-Lightning-4steps-V1.0", "qwen-image-edit-2509"),
        ("qwen-image-edit-2509", "Qwen-Image-Edit-Lightning-8steps-V1.0", "qwen-image-edit"),
        ("qwen-image-edit", "Wuli-Qwen-Image-2512-Turbo-LoRA-4steps-V3.0", "qwen-image"),
        ("qwen-image", "Qwen-Image-Edit-2511-Lightning-4steps-V1.0-bf16", "qwen-image-edit-2511"),
        ("qwen-image-2.1-turbo", "Qwen-Image-2.1-viggle-turbo-4step-lora-r64", "qwen-image-2.1"),
        ("qwen-image-edit-2511", "Qwen-Image-Edit-2511-Lightning-4steps-V1.0-bf16", None),
        ("qwen-image-edit-2511", "lightning_4steps", None),
        ("qwen-image-edit-2511", "qwen_image_lightning_edit_4steps", None),
        ("qwen-image-edit-2511", "qwen_image_watercolor", None),
        ("qwen-image", "Qwen-Image-2512-Lightning-4steps-V1.0-fp32", None),
        *(("qwen-image-2.1", name, None) for name in AUTHOR_SIGMAS["qwen-image-2.1"]),
        *(("z-image", name, None) for name in AUTHOR_SIGMAS["z-image"]),
    ],
)
def test_distilled_lora_of_another_variant_warns(variant, lora_name, trained_for):
    warnings = apply_distilled_loras(detect_config(variant, variant, choice=variant)[0], lora_name)
    assert len(warnings) == bool(trained_for)
    assert all(f"for {trained_for}, and this model is {variant}." in warning for warning in warnings)


VIGGLE_DIRECTORY, VIGGLE_4 = "Qwen-Image-2.1-viggle-4-steps-turbo-GGUF", "qwen-image-2.1, Viggle Turbo in 4 steps"


@pytest.mark.parametrize(
    ("path", "expected", "warns"),
    [
        (f"{VIGGLE_DIRECTORY}/qwen_image_2.1_turbo_Q4_K_S", VIGGLE_4, False),
        (f"qwen\\{VIGGLE_DIRECTORY}\\small\\Qwen-Image-2.1-Turbo-IQ4_XS.gguf", VIGGLE_4, False),
        (f"models--a--{VIGGLE_DIRECTORY}/snapshots/{'0a' * 20}/qwen_image_21_turbo_Q8_0.gguf", VIGGLE_4, False),
        ("Qwen-Image-2.1-viggle-turbo-6step/qwen_image_2.1_turbo_bf16", VIGGLE_4.replace("4", "6"), False),
        ("Qwen-Image-Lightning-8steps/qwen_image_lightning_fp8", "qwen-image, lightning in 8 steps", False),
        ("Qwen-Image-Lightning-8steps/qwen_image_lightning_4steps", "qwen-image, lightning in 4 steps", False),
        ("Qwen-Image-2.1-viggle-turbo/Qwen-Image-2.1-viggle-turbo-Q8_0.gguf", VIGGLE_4, False),
        ("Qwen-2.1-Lightning-v2-RL/qwen_2.1_lightning", "qwen-image-2.1, Lightning v2 in 4 steps", False),
        ("Qwen-2.1-Lightning-4steps/qwen_2.1_lightning_v2_rl", "qwen-image-2.1, Lightning v2 in 4 steps", False),
        ("Qwen-Image-2.1-Turbo-GGUF/qwen_image_2.1_turbo_Q4_K_S", "qwen-image-2.1-turbo", False),
        (f"{VIGGLE_DIRECTORY}/qwen_image_2.1_bf16", "qwen-image-2.1", True),
        (f"{VIGGLE_DIRECTORY}/dreamy_turbo", "qwen-image-2.1-turbo", True),
    ],
)
def test_directory_that_extends_a_distilled_file_name_sets_the_schedule(path, expected, warns):
    actual, messages = detect_config(expected.partition(",")[0], path)
    assert (str(actual), "Warning: " in messages) == (expected, warns)
    description = describe_file(path)
    assert description["families"][actual.variant.family.name]["variant"] == actual.variant.name
    assert description["variants"][actual.variant.name]["steps"] == (actual.distilled or actual.official).steps


def test_choosing_a_distilled_variant_overrides_the_directory():
    path, variant = f"{VIGGLE_DIRECTORY}/qwen_image_2.1_turbo_Q4_K_S", "qwen-image-2.1-turbo"
    assert str(detect_config(variant, path, choice=variant)[0]) == variant


def test_directory_that_extends_a_lora_name_sets_the_schedule():
    assert (
        detect_lora_schedule("qwen-image", "Qwen-Image-Lightning-8steps/qwen_image_lightning.safetensors")[0].steps == 8
    )
