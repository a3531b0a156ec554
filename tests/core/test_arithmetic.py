"""Seeded property tests of size, batch index, resize and key name computations."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus import calculate_dimensions
from PIL import Image

from comfyui_plumbline.conditioning import images
from comfyui_plumbline.core.geometry import REFERENCE_SIZES, LatentGeometry, compute_reference_placement
from comfyui_plumbline.core.sizes import Placement, Size, fit_area
from comfyui_plumbline.lora.key_mapping import flatten_layer_name, group_keys_by_layer
from comfyui_plumbline.models import FAMILIES
from comfyui_plumbline.models.qwen_image.variants import FAMILY as QWEN
from comfyui_plumbline.verify.report import redact_paths
from harness.server import create_image


def generate_sizes(count, seed=0, max_side=5000):
    randint = random.Random(seed).randint
    return [Size(randint(25, max_side), randint(25, max_side)) for _ in range(count)]


def test_fit_area_matches_diffusers():
    for size in generate_sizes(2000):
        assert fit_area(size, 1024**2) == calculate_dimensions(1024**2, size.width / size.height)
    assert fit_area(Size(200, 1), 128**2).height == 32


def test_image_index_is_preserved_when_selecting_batch_elements():
    rng = random.Random(0)
    for _ in range(500):
        count, repeat_count = rng.randint(1, 6), rng.randint(1, 4)
        geometry = LatentGeometry.from_output_size(QWEN, Size(64, 64), batch_size=count * repeat_count)
        assert (image_indices := geometry.get_image_indices(count)) == sorted([*range(count)] * repeat_count)
        batch_indices = rng.choices(geometry.batch_indices, k=rng.randint(1, 5))
        assert replace(geometry, batch_indices=tuple(batch_indices)).get_image_indices(count) == [
            image_indices[index] for index in batch_indices
        ]
        assert geometry.get_image_indices(count * repeat_count + 1) is None


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_reference_is_padded_to_size_multiple(family):
    for output, reference in zip(generate_sizes(1000), generate_sizes(1000, seed=1), strict=True):
        geometry = LatentGeometry.from_output_size(family, output)
        assert all(
            0 <= padded - side < family.size_multiple for padded, side in zip(geometry.padded_size, output, strict=True)
        )
        for rule in REFERENCE_SIZES:
            resized, padded = compute_reference_placement(reference, rule, geometry, output)
            assert padded == resized.round_up(family.size_multiple)
            assert padded.area <= 1.1 * max(geometry.padded_size.area + 32 * sum(padded), 4096**2)


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_reference_with_output_aspect_ratio_is_aligned_at_any_scale(family):
    randint = random.Random(0).randint
    for photo in generate_sizes(2000):
        if max(photo) > 4 * min(photo):
            continue
        for output in (photo, fit_area(photo, 1024**2)) if min(photo) > 256 else ():
            first = LatentGeometry.from_output_size(family, output)
            scale = randint(100, 400) / 100
            latent_size = Size(*(round(side * scale) for side in first.latent_size))
            for geometry in (first, first.resize_latent(latent_size)):
                assert compute_reference_placement(photo, "match_sampler", geometry, output) == (
                    geometry.output_size,
                    geometry.padded_size,
                )


def test_resize_latent_scales_output_size():
    geometry = LatentGeometry.from_output_size(QWEN, Size(1000, 750))
    assert geometry.resize_latent(Size(189, 141)).output_size == (1500, 1125)


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_resize_in_strips_matches_pillow(mode, monkeypatch):
    monkeypatch.setattr(images, "_STRIP_PIXELS", 2000)
    for source, target in [
        *zip(generate_sizes(15, 0, 300), generate_sizes(15, 1, 300), strict=True),
        (Size(70, 90),) * 2,
    ]:
        photo = create_image(*source, mode=mode)
        actual = images.resize_and_pad(images.to_image_tensor(photo)[0], Placement(target, target))
        assert np.array_equal(actual, photo.resize(target, Image.Resampling.LANCZOS))
    monkeypatch.setattr(images, "_LARGE_PIXELS", 0)
    photo, target = create_image(300, 200, mode=mode), Size(96, 64)
    actual = images.resize_and_pad(images.to_image_tensor(photo)[0], Placement(target, target))
    assert np.array_equal(actual, photo.resize(target, Image.Resampling.LANCZOS))


def test_downsample_mask_preserves_single_pixel():
    randrange = random.Random(0).randrange
    for source, output in zip(generate_sizes(100, 0, 600), generate_sizes(100, 1, 600), strict=True):
        mask, x, y = torch.zeros(1, source.height, source.width), randrange(source.width), randrange(source.height)
        mask[0, y, x] = 1
        latent_mask = images.downsample_mask(mask, Placement(output, output.round_up(16)), 8)[0, 0]
        assert latent_mask[y * output.height // source.height // 8, x * output.width // source.width // 8] == 1


def test_lora_key_formats_normalize_to_one_layer_name():
    choose = random.Random(0).choice
    for _ in range(500):
        stack, inside = choose(["transformer_blocks", "layers", "noise_refiner"]), choose(["attn.to_out.0", "mod.1"])
        path = f"{stack}.{choose(range(60))}.{inside}"
        dotted = choose(["", "transformer.", "diffusion_model.", "base_model.model.", "model.diffusion_model."]) + path
        joined = choose(["lora_unet_", "lycoris_", "lora_transformer_"]) + path.replace(".", "_")
        part = choose(["lora_A.weight", "lora_A.default.weight", "lora_down.weight", "lora.down.weight"])
        for layer, parts in group_keys_by_layer(dict.fromkeys([f"{dotted}.{part}", f"{joined}.{part}"])).items():
            assert (flatten_layer_name(layer), list(parts)) == (path.replace(".", "_"), ["lora_down.weight"])


@pytest.mark.parametrize("path", ["/home/ann lee/ComfyUI/x.py", r"C:\Users\Ann Lee\ComfyUI\x.py", r"D:\\ann\\x.py"])
def test_redact_paths_keeps_only_file_name(path):
    assert redact_paths(f"No file '{path}' for 1/2") == "No file '.../x.py' for 1/2"
