"""Convert's file name descriptions agree with the loaders' detection."""

import pytest
from core.test_file_names import PUBLIC_NAMES

from comfyui_plumbline.loading.detection.file_descriptions import describe_file
from comfyui_plumbline.loading.detection.variant import detect_sampling_config
from comfyui_plumbline.models import VARIANTS
from comfyui_plumbline.utils.checkpoint import Checkpoint


@pytest.mark.parametrize("variant_name", PUBLIC_NAMES)
def test_description_matches_loader_sampling_config(variant_name):
    family = VARIANTS[variant_name].family
    for name in PUBLIC_NAMES[variant_name].split():
        description = describe_file(name)
        assert description["model_family"] in (family.name, None), name
        detected_variant = description["families"][family.name]["variant"]
        try:
            sampling_config = detect_sampling_config(family, "auto", Checkpoint(name, {}, {}), name)
        except ValueError:
            assert detected_variant is None, name
            continue
        schedule = sampling_config.distilled or sampling_config.official
        actual = description["variants"][detected_variant]
        assert (detected_variant, actual["steps"], actual["cfg"]) == (variant_name, schedule.steps, schedule.cfg), name


@pytest.mark.parametrize(
    "name", ["", "flux1-dev.safetensors", "z_image/flux2.gguf", pytest.param("a/" * 3000, id="long"), "模型\\.gguf"]
)
def test_other_names_have_no_family(name):
    description = describe_file(name)
    assert description["model_family"] is None and not description["text_encoder_families"]
