"""Seeded synthetic edits with ground truth: real photos with a model's misalignment, blur and color cast.

An edit is determined by its builder and `round_number`. The thresholds in retouch/ were tuned on the even rounds, and
the odd rounds are held out.
"""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy import ndimage

from comfyui_plumbline.retouch.blend import blend_edits
from harness.photos import PHOTOS, add_color_cast, dilate_mask, load_photo, resize_image, warp_image

LEVEL = 1 / 255
BACKGROUNDS = [*PHOTOS, "brick.png", "grass.png", "gravel.png", "ihc.png", "hubble_deep_field.jpg"]


@dataclass
class KnownEdit:
    original: torch.Tensor
    expected: torch.Tensor  # the ground truth, at the original's size
    modes: tuple[str, ...] = ("part",)
    preserved: torch.Tensor | None = None  # the pixels that must be bit-identical to the original
    mask: torch.Tensor | None = None
    ambiguous: bool = False  # the color shift may be a cast or intended, so Blend must warn
    cast_strength: float = 1.0  # scales the simulated color cast
    model_output: torch.Tensor | None = None  # the model's output, if it differs from `expected`
    scored_region: torch.Tensor | None = None  # where the error is measured. The default is the edited pixels.
    edit: torch.Tensor = field(init=False)


def blur_image(image, sigma):
    return torch.from_numpy(ndimage.gaussian_filter(image.numpy(), (sigma, sigma, 0)[: image.ndim]))


def composite_over(background, foreground, alpha):
    return torch.lerp(background, foreground.expand_as(background), alpha[..., None])


class Scene:
    """The random state and source photo of one edit. The photo is `scale` times as wide as the edit."""

    def __init__(self, seed, edit_size, scale, allow_portrait=True):
        self.seed, self.rng, self.scale = seed, np.random.default_rng(seed), scale
        self.edit_size = edit_size[::-1] if self.rng.choice([False, True]) and allow_portrait else edit_size
        self.size = tuple(round(side * scale) for side in self.edit_size)
        self.name = self.rng.choice(PHOTOS)
        self.photo = self.load_image(self.name)
        noise = torch.randn(self.photo.shape, generator=torch.Generator().manual_seed(seed))
        noise = blur_image(0.7 * noise + 0.7 * noise[..., :1].flip(0), self.sample_uniform(0, 0.7))
        self.grain = self.sample_uniform(1.5, 5) * LEVEL * noise / noise.std()
        self.y, self.x = torch.meshgrid(*(torch.linspace(-1, 1, side) for side in self.size[::-1]), indexing="ij")

    def sample_uniform(self, low, high):
        return float(self.rng.uniform(low, high))

    def sample_color(self, low=0.1, high=0.9):
        return torch.tensor(self.rng.uniform(low, high, 3)).float()

    def load_image(self, name):
        image = 0.03 + 0.92 * load_photo(name, self.size)
        return image.flip(1) if self.rng.random() < 0.5 else image

    def sample_other_image(self):
        return self.load_image(self.rng.choice([name for name in BACKGROUNDS if name != self.name]))

    def sample_ramp(self):
        angle = self.sample_uniform(0, 2 * math.pi)
        return ((self.x * math.cos(angle) + self.y * math.sin(angle)) / 1.42)[..., None]

    def sample_background(self):
        """Return another photo or a color gradient."""
        return (
            self.sample_other_image() if self.rng.random() < 0.5 else (self.sample_color() + 0.08 * self.sample_ramp())
        )

    def sample_blob(self, area, anywhere=False):
        """Return the anti-aliased alpha of a lobed blob that covers the fraction `area` of the image."""
        radius = math.sqrt(4 * area / math.pi)
        max_offset = max(0, 0.9 - radius) * (1 if anywhere else 0.3)
        x = self.x - self.sample_uniform(-max_offset, max_offset)
        y = self.y - self.sample_uniform(-max_offset, max_offset)
        lobes = sum(
            self.sample_uniform(0, 0.09) * (n * torch.atan2(y, x) + self.sample_uniform(0, 7)).sin() for n in (2, 3, 5)
        )
        return ((radius * (1 + lobes) - torch.hypot(x, y)) * min(self.size) / 2 + 0.5).clamp(0, 1)

    def add_grain(self, image):
        return (image + self.grain).clamp(0, 1)

    def compute_interior(self, alpha, edit_pixels):
        return torch.from_numpy(ndimage.distance_transform_edt(alpha.numpy() > 0.5) > edit_pixels * self.scale)

    def compute_exterior(self, alpha, edit_pixels=32):
        return dilate_mask((alpha > 0).float(), round(edit_pixels * self.scale)) == 0

    def sample_warm_shift(self, levels):
        return levels * LEVEL * torch.tensor([1, self.sample_uniform(0, 0.3), -1])

    def simulate_model_output(self, image, cast_strength, size=None):
        """Downscale, blur, warp by up to 2%, add a color cast and noise, and quantize to 8 bits."""
        scale, shift = 1 + self.sample_uniform(-0.02, 0.02), self.rng.uniform(-0.015, 0.015, 2)
        small = blur_image(resize_image(image, size or self.edit_size), self.sample_uniform(0.2, 0.7))
        small = warp_image(small, scale, scale + self.sample_uniform(-0.005, 0.005), *shift)
        rgb = torch.lerp(small[..., :3], add_color_cast(small[..., :3], self.seed, noise=0), 0.7 * cast_strength)
        noise = LEVEL * torch.randn(rgb.shape, generator=torch.Generator().manual_seed(self.seed + 1))
        return (torch.cat([rgb + noise, small[..., 3:]], dim=-1).clamp(0, 1) * 255).round() / 255


def add_object(scene):
    alpha = scene.sample_blob(scene.sample_uniform(0.005, 0.12), anywhere=True)
    expected = composite_over(scene.photo, 0.6 * scene.sample_color() + 0.4 * scene.sample_other_image(), alpha)
    return KnownEdit(scene.add_grain(scene.photo), scene.add_grain(expected), preserved=scene.compute_exterior(alpha))


def remove_object_and_shadow(scene):
    alpha = scene.sample_blob(scene.sample_uniform(0.01, 0.06), anywhere=True)
    background = torch.lerp(
        scene.photo, scene.sample_color(0.5, 0.9), blur_image(dilate_mask(alpha, len(alpha) // 7), 9)[..., None]
    )
    shadow = blur_image(alpha.roll(len(alpha) // 25, 0), len(alpha) / 28)[..., None]
    original = composite_over(
        background * (1 - scene.sample_uniform(0.1, 0.35) * shadow), scene.sample_color(0, 0.4), alpha
    )
    return KnownEdit(
        scene.add_grain(original),
        scene.add_grain(background),
        preserved=scene.compute_exterior((shadow[..., 0] > 0.002).float()),
    )


def _build_background_edit(scene, old, new, area, relight=lambda subject: subject):
    alpha = scene.sample_blob(area)
    original = scene.add_grain(composite_over(old, scene.photo, alpha))
    return KnownEdit(
        original,
        composite_over(scene.add_grain(new), relight(original).clamp(0, 1), alpha),
        preserved=scene.compute_interior(alpha, 3),
    )


def replace_background(scene):
    old = scene.sample_background()
    while ((new := scene.sample_background()) - old).abs().mean() < 0.1:
        pass
    return _build_background_edit(scene, old, new, scene.sample_uniform(0.05, 0.6))


def make_background_white(scene):
    old = torch.full_like(scene.photo, scene.sample_uniform(232, 243) * LEVEL)
    return _build_background_edit(scene, old, old + 1, scene.sample_uniform(0.08, 0.5))


def blur_background(scene):
    old = scene.load_image(scene.rng.choice(["brick.png", "grass.png", "gravel.png", "ihc.png"]))
    return _build_background_edit(scene, old, blur_image(old, len(old) / 50), scene.sample_uniform(0.15, 0.5))


def warm_background(scene):
    old = 0.1 + 0.8 * scene.sample_other_image()
    return _build_background_edit(scene, old, old + scene.sample_warm_shift(20), 0.25)


def replace_background_and_lighting(scene):
    light = (1 + 0.9 * scene.sample_ramp()) * scene.sample_color(0.6, 1) * 0.85
    case = _build_background_edit(
        scene,
        scene.sample_background(),
        scene.sample_other_image(),
        scene.sample_uniform(0.2, 0.5),
        lambda subject: subject * light,
    )
    return KnownEdit(case.original, case.expected, ("light",), cast_strength=0)


def remove_background(scene):
    alpha = scene.sample_blob(scene.sample_uniform(0.05, 0.6))
    original = scene.add_grain(composite_over(scene.sample_background(), scene.photo, alpha))
    expected = torch.cat([original, alpha[..., None]], dim=-1)
    model_output = torch.cat(
        [composite_over(torch.ones_like(original), original, dilate_mask(alpha, 2)), alpha[..., None]], dim=-1
    )
    return KnownEdit(original, expected, ("alpha",), scene.compute_interior(alpha, 3), model_output=model_output)


def _build_lighting_edit(scene, change, clean=None):
    """Build a lighting edit. It gets no color cast, which would be indistinguishable from the new lighting."""
    original = scene.add_grain(scene.photo if clean is None else clean)
    return KnownEdit(original, change(original).clamp(0, 1), ("light",), cast_strength=0)


def shift_color_temperature(scene):
    return _build_lighting_edit(
        scene, lambda image: image + scene.sample_warm_shift(scene.sample_uniform(7, 14) * scene.rng.choice([1, -1]))
    )


def apply_lighting_gradient(scene):
    return _build_lighting_edit(
        scene,
        lambda image: (
            image * (0.9 + scene.sample_uniform(0.3, 0.7) * scene.sample_ramp()) * scene.sample_color(0.85, 1.1)
        ),
    )


def convert_to_night(scene):
    return _build_lighting_edit(
        scene, lambda image: image ** scene.sample_uniform(1.2, 1.6) * torch.tensor([0.45, 0.55, 0.85])
    )


def remove_haze(scene):
    haze = scene.sample_uniform(0.2, 0.4) + 0.1 * scene.sample_ramp()
    return _build_lighting_edit(
        scene, lambda image: (image - 0.8 * haze) / (1 - haze), scene.photo * (1 - haze) + 0.8 * haze
    )


def convert_to_grayscale(scene):
    # Add color first, because one of the photos is already grayscale.
    tinted = scene.photo * (1 + 0.3 * scene.sample_ramp() * torch.tensor([1, 0, -1]))
    return _build_lighting_edit(
        scene, lambda image: (image @ torch.tensor([0.3, 0.59, 0.11]))[..., None].repeat(1, 1, 3), tinted
    )


def restore_sharpness(scene):
    original = blur_image(scene.photo, scene.sample_uniform(1.3, 2.2) * scene.scale)
    return KnownEdit(original, scene.photo, ("detail",))


def change_style(scene):
    lines = (scene.photo - blur_image(scene.photo, 3 * scene.scale)).abs().amax(-1, keepdim=True)
    expected = ((1 - 8 * lines).clamp(0, 1) * scene.sample_color(0.8, 1)) * (0.7 + 0.3 * scene.load_image("gravel.png"))
    return KnownEdit(scene.add_grain(scene.photo), expected, ("whole",), cast_strength=0)


def change_viewpoint(scene):
    expected = warp_image(scene.photo, *[scene.sample_uniform(1.3, 1.8)] * 2, scene.sample_uniform(-0.1, 0.1), 0)
    return KnownEdit(scene.add_grain(scene.photo), expected, ("whole",), cast_strength=0)


def fill_exact_mask(scene):
    alpha = scene.sample_blob(scene.sample_uniform(0.02, 0.2), anywhere=True)
    original = composite_over(scene.photo, scene.sample_color(), alpha)
    return KnownEdit(scene.add_grain(original), scene.add_grain(scene.photo), preserved=alpha == 0, mask=alpha)


def fill_gray_padding(scene):
    mask = (scene.x.abs() > scene.sample_uniform(0.5, 0.8)).float()
    expected = scene.add_grain(scene.photo)
    return KnownEdit(composite_over(expected, torch.tensor(0.5), mask), expected, preserved=mask == 0, mask=mask)


def add_tint_inside_mask(scene):
    alpha = scene.sample_blob(scene.sample_uniform(0.01, 0.05), anywhere=True)
    mask = dilate_mask((alpha > 0).float(), len(alpha) // 12)
    expected = scene.add_grain(composite_over(scene.photo, scene.sample_color(), alpha))
    model_output = expected + mask[..., None] * scene.sample_color(-10, 10) * LEVEL
    return KnownEdit(
        scene.add_grain(scene.photo), expected, preserved=mask == 0, mask=mask, model_output=model_output.clamp(0, 1)
    )


def mask_night_edit(scene):
    mask, case = (scene.sample_blob(0.15, anywhere=True) > 0).float(), convert_to_night(scene)
    return KnownEdit(
        case.original,
        case.expected,
        preserved=mask == 0,
        mask=mask,
        cast_strength=0,
        scored_region=scene.compute_interior(mask, 16),
    )


def add_object_and_warm_image(scene):
    case = add_object(scene)
    expected = (case.expected + scene.sample_warm_shift(scene.sample_uniform(9, 13))).clamp(0, 1)
    return KnownEdit(case.original, expected, ("part", "light"), ambiguous=True, cast_strength=0.5)


def apply_cast_only(scene):
    original = scene.add_grain(scene.photo)
    return KnownEdit(original, original, ("part", "light"), ambiguous=True, cast_strength=0.7)


EDIT_BUILDERS = [
    add_object,
    remove_object_and_shadow,
    replace_background,
    make_background_white,
    blur_background,
    warm_background,
    replace_background_and_lighting,
    remove_background,
    shift_color_temperature,
    apply_lighting_gradient,
    convert_to_night,
    remove_haze,
    convert_to_grayscale,
    restore_sharpness,
    change_style,
    change_viewpoint,
    fill_exact_mask,
    fill_gray_padding,
    add_tint_inside_mask,
    mask_night_edit,
    add_object_and_warm_image,
    apply_cast_only,
]


def build_known_edit(build_edit, round_number, edit_size=(608, 416), scale=2, allow_portrait=True):
    """Build a seeded edit. With `allow_portrait`, half of the images have portrait orientation."""
    scene = Scene(1000 * round_number + EDIT_BUILDERS.index(build_edit), edit_size, scale, allow_portrait)
    case = build_edit(scene)
    case.edit = scene.simulate_model_output(
        case.expected if case.model_output is None else case.model_output, case.cast_strength
    )
    return case


@dataclass
class BlendOutcome:
    image: torch.Tensor
    changed: torch.Tensor
    verdict: str
    mode: str
    warned: bool  # excludes the warning about upscaling, which does not indicate an ambiguous mode
    preserved_fraction: float | None  # of the pixels in `KnownEdit.preserved`
    error: float  # mean absolute error over the edited pixels, in 8-bit levels


def evaluate_blend(case, **options):
    images, changed, _, verdict = blend_edits(case.original[None], case.edit[None], mask=case.mask, **options)
    image, expected = images[0], case.expected
    same = (image[..., :3] == case.original).all(-1) & (image[..., 3:] == 1).all(-1)
    edited = (expected[..., :3] != case.original).any(-1) | (expected[..., 3:] < 1).any(-1)
    edited = edited if case.scored_region is None else case.scored_region
    error = (
        (image - expected)[..., -1:]
        if image.shape[-1] == expected.shape[-1] == 4
        else image[..., :3] - expected[..., :3]
    )
    if case.modes != ("light",):  # synthesized grain matches the original's only statistically
        error = blur_image(error, 2)
    return BlendOutcome(
        image,
        changed[0],
        verdict,
        verdict.partition(":")[0],
        verdict.count("Warning:") > verdict.count("is enlarged to"),
        None if case.preserved is None else float(same[case.preserved].float().mean()),
        float(error[edited if edited.any() else ~edited].abs().mean()) / LEVEL,
    )
