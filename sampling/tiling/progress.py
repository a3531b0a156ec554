"""One progress bar for all tiles, with a preview of the current tile."""

from functools import partial

from comfy import model_management
from torch import Tensor

from ...comfy_compat.sampling import Callback
from ...core.geometry import LatentGeometry


class TileProgress:
    def __init__(self, callback: Callback | None, tile_count: int, initial_latent: Tensor) -> None:
        """Wrap the sampler node's `callback`. `initial_latent` is normalized, and is modified in place."""
        self.callback, self.tile_count, self.predicted = callback, tile_count, initial_latent
        self.completed_steps: dict[tuple[int, int], int] = {}  # by tile offset
        self.preview: Tensor | None = None

    def build_callback(self, tile: LatentGeometry) -> Callback:
        return partial(self._report_step, tile)

    def finalize_preview(self) -> None:
        """Replace the last preview tensor's data with the whole latent, for SamplerCustom's denoised output.

        Passing the whole latent to the callback instead would run the preview decoder at full size.
        """
        if self.preview is not None:
            self.preview.data = self.predicted.to(self.preview)

    def _report_step(self, tile: LatentGeometry, step: int, denoised: Tensor, x: Tensor, steps: int) -> None:
        model_management.throw_exception_if_processing_interrupted()
        if self.callback is None:
            return
        if step + 1 >= steps:
            tile.crop_tensor(self.predicted).copy_(denoised)
        self.completed_steps[tile.offset], self.preview = min(step + 1, steps), denoised.clone()
        self.callback(sum(self.completed_steps.values()) - 1, self.preview, x, self.tile_count * steps)
