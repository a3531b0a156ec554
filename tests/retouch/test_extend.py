"""Padding for outpainting."""

import random

import pytest
import torch
from PIL import Image

from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.retouch.extend import ANCHORS, ASPECTS, Margins, compute_margins, extend_images


def test_margins_reach_aspect_by_padding_one_axis_from_anchor():
    rng = random.Random(0)
    for _ in range(3000):
        size, min_margins = Size(rng.randint(1, 9000), rng.randint(1, 9000)), Margins(*rng.choices([0, 0, 7, 300], k=4))
        aspect, anchor = rng.choice(ASPECTS[:-1]), rng.choice(list(ANCHORS))
        margins = compute_margins(size, aspect, anchor, min_margins)
        added = Margins(*(margin - minimum for margin, minimum in zip(margins, min_margins, strict=True)))
        (width, height), (aspect_width, aspect_height) = margins.pad_size(size), map(int, aspect.split(":"))
        assert (
            min(abs(width - height * aspect_width / aspect_height), abs(height - width * aspect_height / aspect_width))
            <= 0.5
        )
        assert min(added) >= 0 and 0 in (added.left + added.right, added.top + added.bottom)
        for first_side, second_side in (("left", "right"), ("top", "bottom")):
            near, far = getattr(added, first_side), getattr(added, second_side)
            assert near == 0 if first_side in anchor else far == 0 if second_side in anchor else abs(near - far) <= 1
        assert compute_margins(Size(width, height), aspect, anchor, Margins()) == Margins()


def test_image_is_unchanged_and_mask_covers_opaque_gray_padding():
    images = torch.rand(2, 30, 40, 4)
    extended, mask = extend_images(images, "none", "center", Margins(left=5, bottom=9))
    assert extended.shape == (2, 39, 45, 4) and torch.equal(extended[:, :30, 5:], images)
    assert torch.equal(extended[mask == 0], images.flatten(0, 2))
    assert (extended[mask == 1] * 255).unique(dim=0).tolist() == [[128, 128, 128, 255]]


def test_empty_and_oversized_padding_are_rejected():
    with pytest.raises(ValueError, match="Nothing would be added"):
        extend_images(torch.rand(1, 30, 40, 3), "4:3", "center", Margins())
    with pytest.raises(ValueError, match="over 200 megapixels"):
        extend_images(torch.rand(1, 30, 40, 3), "16:9", "center", Margins(top=16384))


def test_blend_copies_only_padding_from_downscaled_outpainting(server):
    graph = server.create_graph()
    scene = Image.linear_gradient("L").resize((480, 270)).convert("RGB")
    photo, _, _ = graph.PlumblineLoadPhoto(image=server.upload_image(scene.crop((105, 0, 375, 270))))
    extended, mask = graph.PlumblineExtend(image=photo)
    blended = graph.PlumblineBlend(
        original=extended, mask=mask, edited=server.add_image(graph, scene.resize((224, 128)))
    )
    photo, blended, expected = graph.run_and_capture(photo, blended, server.add_image(graph, scene))
    assert torch.equal(blended[:, :, 105 + 16 : 375 - 16], photo[:, :, 16:-16])
    assert (blended - expected)[:, :, :105].abs().max() < 0.03
