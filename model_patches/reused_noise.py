"""Replace initial noise that generated one of an edit's references.

A Qwen-Image 2.1 edit that starts from that noise returns an oversharpened copy and ignores the prompt. A generated
image stays correlated with its initial noise (NoisePrints, Goren et al. 2025, arXiv:2510.13793), so one dot product
with the reference's latent detects the case.
"""

from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..utils.messages import log_info

Z_THRESHOLD = 6  # unrelated noise exceeds it with probability 1e-9
MAX_DRAW_ATTEMPTS = 1000  # each reference generated from a replacement rejects one draw


def replace_reused_noise(
    noise: Tensor, references: Iterable[Tensor], seed: int, batch_indices: Sequence[int]
) -> Tensor:
    """Return `noise`, with a new draw for each image whose noise correlates with a reference latent of its size.

    `noise` is (B, C, H, W) or (B, C, targets, H, W). A new draw depends on `seed` and on the image's entry in
    `batch_indices`, so selecting an element from a batch does not change it.
    """
    same_size = [latent.to(noise.device) for latent in references if latent.shape[-2:] == noise.shape[-2:]]
    if not same_size:
        return noise
    residuals = torch.cat(list(map(compute_residuals, same_size)))
    is_reused = (compute_z_scores(noise, residuals) > Z_THRESHOLD).tolist()
    if not any(is_reused):
        return noise
    noise = noise.clone()
    targets = noise if noise.ndim == 5 else noise[:, :, None]
    positions = product(range(len(targets)), range(targets.shape[2]))
    reused_positions = [position for position, reused in zip(positions, is_reused, strict=True) if reused]
    for element, target in reused_positions:
        image_noise = targets[element, :, target]
        image_noise.copy_(_draw_unrelated_noise(image_noise, residuals, (seed % 2**64, batch_indices[element], target)))
    indices = ", ".join(dict.fromkeys(str(batch_indices[element]) for element, _ in reused_positions))
    scope = f" for batch index {indices}" if len(noise) > 1 else ""
    log_info(f"Drew other noise{scope}: this seed's noise generated a reference, and would oversharpen the edit.")
    return noise


def compute_residuals(latent: Tensor) -> Tensor:
    """Return each image of `latent` minus its 3x3 local mean, as a row of unit norm, or of zeros if it is constant."""
    images = _split_images(latent)
    local_mean = F.avg_pool2d(images, 3, stride=1, padding=1, count_include_pad=False)
    return F.normalize((images - local_mean).flatten(1))


def compute_z_scores(noise: Tensor, residuals: Tensor) -> Tensor:
    """Return each image's largest z-score over `residuals`.

    Each score is standard normal for unrelated white noise of any scale, and 0 for zero noise.
    """
    directions = F.normalize(_split_images(noise).flatten(1))
    return (directions @ residuals.T).amax(1) * directions.shape[1] ** 0.5


def _split_images(latent: Tensor) -> Tensor:
    """Return `latent` as (images, C, H, W) in fp32, with any target axis merged into the batch."""
    return latent.float().movedim(1, -3).flatten(end_dim=-4)


def _draw_unrelated_noise(noise_CHW: Tensor, residuals: Tensor, entropy: tuple[int, ...]) -> Tensor:
    """Return the first draw that passes the test, at the scale of `noise_CHW`.

    The reference of the third edit in a chain also correlates with the first draw.
    """
    for attempt in range(1, MAX_DRAW_ATTEMPTS + 1):
        generator = np.random.default_rng([*entropy, attempt])
        draw = torch.from_numpy(generator.standard_normal(noise_CHW.shape, np.float32)).to(noise_CHW)
        if not compute_z_scores(draw[None], residuals) > Z_THRESHOLD:
            return draw * noise_CHW.square().mean().sqrt()
    raise RuntimeError(f"All {MAX_DRAW_ATTEMPTS} noise draws correlate with a reference latent. Change the seed.")
