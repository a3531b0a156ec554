"""Runs Blend on a single image, and measures the result."""

from types import SimpleNamespace

from comfyui_plumbline.retouch.blend import blend_edits
from comfyui_plumbline.utils.messages import capture_messages
from harness.photos import add_color_cast, dilate_mask, sample_transform, warp_image


def run_blend(original, edit, mask=None, **options):
    with capture_messages() as messages:
        image, changed, layer, verdict = blend_edits(original[None], edit[None], mask=mask, **options)
    outputs = {"image": image[0], "changed": changed[0], "layer": layer[0], "verdict": verdict}
    return SimpleNamespace(
        **outputs, messages="\n".join(messages), mode=verdict.partition(":")[0], warned="Warning" in verdict
    )


def simulate_model_output(image, seed=0):
    return add_color_cast(warp_image(image, *sample_transform(seed)), seed)


def find_equal_pixels(actual, expected):
    return (actual == expected).all(-1)


def compute_mean_error(actual, expected, region):
    """Return the mean absolute difference over `region`, in 8-bit levels."""
    return 255 * (actual - expected)[region].abs().mean()


def erode_mask(mask, radius=14):
    return dilate_mask(1 - mask, radius) == 0
