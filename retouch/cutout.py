"""Alpha matting: refines an edit's alpha on the full-resolution original.

An edge pixel is a mixture of the subject's and the background's colors, and its alpha is the mixing ratio (Smith and
Blinn, 1996). Where the two colors are too similar or too textured, the edit's alpha is used unchanged.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import thresholds
from .filters import LEVEL, LINEAR, StripResampler, get_size, min_filter, smoothstep, weighted_blur
from .images import OPAQUE_ALPHA, has_alpha
from .masks import Box

_EDGE_TOLERANCE_PIXELS = 2  # the maximum position error of the edit's edge
_COLOR_SIGMA = 3.0  # in pixels, for averaging the subject's and the background's colors


class AlphaMatte:
    def __init__(self, original: Tensor, alpha: Tensor) -> None:
        """Fit local colors to `original` and the edit's `alpha`, which must be aligned and of equal size."""
        self.alpha = ((alpha - (1 - OPAQUE_ALPHA)) / (2 * OPAQUE_ALPHA - 1)).clamp(0, 1)
        rgb = original[..., :3]
        subject = min_filter(self.alpha > thresholds.SUBJECT_ALPHA, _EDGE_TOLERANCE_PIXELS)
        background = min_filter(self.alpha < thresholds.BACKGROUND_ALPHA, _EDGE_TOLERANCE_PIXELS)
        moments = torch.cat([rgb, rgb.square().sum(-1, keepdim=True), torch.ones_like(rgb[..., :1])], dim=-1)
        foreground_color, background_color = (
            weighted_blur(moments, region, _COLOR_SIGMA) for region in (subject, background)
        )

        def compute_variance(region: Tensor) -> Tensor:
            return (region[..., 3] - region[..., :3].square().sum(-1)).relu()

        contrast = (foreground_color - background_color)[..., :3].square().sum(-1)
        separability = contrast / (
            compute_variance(foreground_color) + compute_variance(background_color) + (6 * LEVEL) ** 2
        )
        # Glass and smoke have no definite subject and background pixels nearby, so they keep the edit's alpha.
        edge = (
            ~subject
            & ~background
            & (torch.minimum(foreground_color[..., 4], background_color[..., 4]) > thresholds.MIN_SAMPLE_COVERAGE)
        )
        self.confidence = smoothstep((separability - 2) / 8) * edge
        self.colors = torch.cat([foreground_color[..., :3], background_color[..., :3]], dim=-1).permute(2, 0, 1)[None]

    def apply_alpha(self, image: Tensor, strips: list[Box], changed: Tensor, mask: Tensor | None) -> None:
        """Set the alpha of the RGBA `image` in place, and record the removed opacity in `changed`."""
        assert has_alpha(image)
        size = get_size(image)
        planes = torch.stack([self.alpha, self.confidence], dim=-1)
        upsampled = StripResampler(planes, size, strips[0].columns, kernel=LINEAR)
        for box in strips:
            pixels, (alpha, confidence) = image[box], upsampled[box.rows].unbind(-1)
            if size.area > self.alpha.numel():  # otherwise the original has no finer detail
                rows, columns = (confidence > 0).nonzero(as_tuple=True)
                coordinates = torch.stack(
                    [(columns + 0.5) / size.width, (rows + box.rows.start + 0.5) / size.height], -1
                )
                edge = pixels[rows, columns, :3]
                alpha[rows, columns], decontaminated = self._refine_edge(
                    edge, coordinates, alpha[rows, columns], confidence[rows, columns]
                )
                pixels[rows, columns, :3] = (
                    decontaminated if mask is None else edge.lerp(decontaminated, mask[box][rows, columns, None])
                )
            removed = (pixels[..., 3] - alpha).relu_()
            removed = removed.mul_(removed > 1e-6) if mask is None else removed.mul_(mask[box])
            pixels[..., 3] -= removed
            changed[box].clamp_(min=removed)

    def _refine_edge(
        self, pixels: Tensor, coordinates: Tensor, alpha: Tensor, confidence: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the refined alpha of the edge `pixels`, and their colors without background spill."""
        colors = F.grid_sample(self.colors, 2 * coordinates[None, None] - 1, padding_mode="border", align_corners=False)
        foreground_color, background_color = colors[0, :, 0].T.split(3, dim=-1)
        axis = foreground_color - background_color
        mixture = ((pixels - background_color) * axis).sum(-1) / axis.square().sum(-1).clamp(min=1e-6)
        mixed = alpha < OPAQUE_ALPHA
        # The margins keep grain from making either side translucent.
        alpha = alpha.lerp(((mixture - 0.12) / 0.76).clamp(0, 1), confidence)
        spill = (1 - mixture).clamp(0, 1) * confidence * ((alpha > 0) & (mixed | (alpha < 1)))
        return alpha, (pixels + spill[:, None] * axis).clamp(0, 1)
