"""Crop and Blend: accuracy on seeded edits with a known result, or CPU time and memory on a large photo (Linux)."""

import argparse
import logging
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

from common import OUTPUT_DIRECTORY, print_header, print_row

# isort: split
import torch
from torch import Tensor
from torchvision.utils import save_image

from comfyui_plumbline.core.sizes import Size, fit_area
from comfyui_plumbline.retouch.blend import blend_edits
from comfyui_plumbline.retouch.crop import MEGAPIXEL, crop_image
from comfyui_plumbline.retouch.filters import resample
from harness import known_edits, photos

SEEDS = {"tuning": range(0, 12, 2), "held-out": range(1, 12, 2)}
EDIT_SIZE = (608, 416)
PHOTO = "motorcycle_left.png"

BlendCall = Callable[..., tuple]  # `blend` with its images bound


def build_thumbnails(*images: Tensor) -> Iterator[Tensor]:
    """Yield channels-first thumbnails, composited over magenta."""
    for image in images:
        alpha = image[..., 3:] if image.shape[-1] == 4 else 1
        composite = image[..., :3] * alpha + torch.tensor([1.0, 0, 1]) * (1 - alpha)
        yield photos.resize_image(composite, (360, 300)).permute(2, 0, 1)


def report_accuracy(split: str, name_filter: str) -> None:
    (output_directory := OUTPUT_DIRECTORY / "retouch").mkdir(parents=True, exist_ok=True)
    print_header("Edit", "Ambiguous", "Correct mode", "Warned", "Least kept exactly", "Mean error, of 255", "Worst")
    for kind in (kind for kind in known_edits.EDIT_BUILDERS if name_filter in kind.__name__):
        correct_count, warned_count, preserved_fractions, errors, thumbnails = 0, 0, [], [], []
        for seed in SEEDS[split]:
            case = known_edits.build_known_edit(kind, seed, EDIT_SIZE, 2)
            result = known_edits.evaluate_blend(case)
            correct_count += result.mode in case.modes
            warned_count += result.warned
            preserved_fractions += [] if result.preserved_fraction is None else [result.preserved_fraction]
            errors += [] if case.ambiguous or "whole" in case.modes else [result.error]
            change_mask = result.changed[..., None].expand(-1, -1, 3)
            thumbnails += build_thumbnails(case.original, case.edit, result.image, change_mask)
        save_image(thumbnails, output_directory / f"{kind.__name__}.png", nrow=4)
        min_preserved = f"{min(preserved_fractions):.1%}" if preserved_fractions else ""
        error_cells = [f"{statistics.mean(errors):.1f}", f"{max(errors):.1f}"] if errors else ["", ""]
        correct = f"{correct_count} of {len(SEEDS[split])}"
        print_row(kind.__name__, "yes" if case.ambiguous else "", correct, warned_count, min_preserved, *error_cells)


def resize_with_grain(image: Tensor, size: Size) -> Tensor:
    return resample(image, size).add_(torch.randn(size.height, size.width, 1), alpha=3 / 255).clamp_(0, 1)[None]


def build_masked_case(margin: float, size: Size) -> BlendCall:
    original = resize_with_grain(photos.load_photo(PHOTO), size)
    mask = photos.build_box_mask(original[0], margin, margin, 1 - margin, 1 - margin)
    crops, masks, _ = crop_image(original, mask)
    edit = photos.add_color_cast(photos.warp_image(photos.fill_mask(crops[0], masks[0]), *photos.sample_transform(0)))[
        None
    ]
    return lambda **options: blend_edits(original, edit, crop_image(original, mask)[2], **options)


def build_unmasked_case(kind: Callable[..., object], size: Size) -> BlendCall:
    case = known_edits.build_known_edit(kind, 1, fit_area(size, MEGAPIXEL), scale=1, allow_portrait=False)
    return partial(blend_edits, resize_with_grain(case.original, size), case.edit[None])


def build_upscale_case(size: Size) -> BlendCall:
    source = photos.load_photo(PHOTO, (size.width // 4, size.height // 4))
    return partial(blend_edits, source[None], resize_with_grain(source * 0.97, size), take="detail")


COST_CASES = {
    "Crop and Blend, mask over 4%": partial(build_masked_case, 0.4),
    "Crop and Blend, mask over 81%": partial(build_masked_case, 0.05),
    "An object added": partial(build_unmasked_case, known_edits.add_object),
    "A new backdrop": partial(build_unmasked_case, known_edits.replace_background),
    "A warmer background": partial(build_unmasked_case, known_edits.warm_background),
    "New light": partial(build_unmasked_case, known_edits.apply_lighting_gradient),
    "A new backdrop and light": partial(build_unmasked_case, known_edits.replace_background_and_lighting),
    "A cut-out": partial(build_unmasked_case, known_edits.remove_background),
    "A new style": partial(build_unmasked_case, known_edits.change_style),
    "A fourfold enlargement": build_upscale_case,
}


def read_peak_rss_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def measure_blend(run_blend: BlendCall) -> list[str]:
    """Return the blend mode, the CPU seconds, the longest interval between cancellation checks, and the GB added."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak RSS
    initial_bytes, times = read_peak_rss_bytes(), [time.process_time()]
    mode = run_blend(check_interrupt=lambda: times.append(time.process_time()))[3].partition(":")[0]
    times.append(time.process_time())
    latency, added_bytes = max(end - start for start, end in pairwise(times)), read_peak_rss_bytes() - initial_bytes
    return [mode, f"{times[-1] - times[0]:.1f}", f"{latency:.1f}", f"{added_bytes / 1e9:.2f}"]


def report_cost(width: int, name_filter: str) -> None:
    torch.set_num_threads(1)  # CPU time then equals wall time on an idle machine
    print_header("Job", "Mode", "CPU seconds", "Longest wait for Cancel, s", "Added memory, GB")
    for name, build_case in COST_CASES.items():
        if name_filter in name:
            print_row(name, *measure_blend(build_case(Size(width, width * 2 // 3))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["accuracy", "cost"])
    parser.add_argument("--split", choices=SEEDS, default="held-out", help="the edits of the accuracy table")
    parser.add_argument("--width", type=int, default=6000, help="of the cost table's 3:2 photo")
    parser.add_argument("--only", default="", help="run the rows whose names contain this")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    if options.table == "accuracy":
        report_accuracy(options.split, options.only)
    else:
        report_cost(options.width, options.only)
