"""The geometry of a latent (size, frames and batch) and of the output image that is cropped from it."""

from dataclasses import dataclass, replace

from torch import Tensor

from .sizes import Placement, Size, fit_area, matches_aspect
from .variants import Family

OFFICIAL_REFERENCE_AREA = 1024**2
MAX_REFERENCE_AREA = 4096**2
REFERENCE_SIZES = ("match_sampler", "official", "original")


@dataclass(frozen=True)
class LatentGeometry:
    family: Family
    latent_size: Size
    output_size: Size  # in pixels, cropped from the top left corner
    frame_count: int = 1  # when the latent was created
    batch_size: int = 1  # when the latent was created
    batch_indices: tuple[int, ...] = (0,)  # the index of each current batch element in the original batch
    parent: "LatentGeometry | None" = None  # for a tile, the geometry of the whole image
    offset: tuple[int, int] = (0, 0)  # for a tile, its (left, top) position in latent pixels

    @classmethod
    def from_output_size(
        cls, family: Family, output_size: Size, frame_count: int = 1, batch_size: int = 1
    ) -> "LatentGeometry":
        latent_size = output_size.round_up(family.size_multiple).divide_ceil(family.vae_scale)
        return cls(family, latent_size, output_size, frame_count, batch_size, tuple(range(batch_size)))

    @property
    def padded_size(self) -> Size:
        """The size in pixels, rounded up to the family's `size_multiple`."""
        return self.latent_size.scale_by(self.family.vae_scale).round_up(self.family.size_multiple)

    @property
    def is_padded(self) -> bool:
        return self.output_size != self.latent_size.scale_by(self.family.vae_scale)

    @property
    def placement(self) -> Placement:
        """The resize and padding that align an image with the output."""
        return Placement(self.output_size, self.padded_size)

    @property
    def token_count(self) -> int:
        return self.latent_size.divide_ceil(self.family.patch_size).area

    @property
    def root(self) -> "LatentGeometry":
        return self.parent or self

    def crop_tensor(self, tensor: Tensor, scale: int = 1) -> Tensor:
        """Return this tile's view of a full-size (..., H, W) `tensor` that has `scale` values per latent pixel side."""
        (left, top), (width, height) = self.offset, self.padded_size.divide_ceil(self.family.vae_scale)
        return tensor[..., top * scale : (top + height) * scale, left * scale : (left + width) * scale]

    def resize_latent(self, latent_size: Size) -> "LatentGeometry":
        """Return the geometry after another node changed the latent's size to `latent_size`.

        Enlarging scales the padding with the latent. Otherwise a side that changed is assumed to be cropped, and has no
        padding.
        """
        is_enlarged = all(new >= old for new, old in zip(latent_size, self.latent_size, strict=True))
        sides = (
            round(side * new / old) if is_enlarged or new == old else new * self.family.vae_scale
            for side, new, old in zip(self.output_size, latent_size, self.latent_size, strict=True)
        )
        return replace(self, latent_size=latent_size, output_size=Size(*sides))

    def get_image_indices(self, image_count: int) -> list[int] | None:
        """Return the image index of each batch element, or None if the batch size is not a multiple of `image_count`.

        Consecutive batch elements share an image.
        """
        batch_size = next(
            (
                batch_size
                for batch_size in (self.batch_size, max(self.batch_indices) + 1)
                if batch_size % image_count == 0
            ),
            None,
        )
        return [index % batch_size * image_count // batch_size for index in self.batch_indices] if batch_size else None


def compute_reference_placement(
    size: Size, rule: str, geometry: LatentGeometry, initial_output_size: Size
) -> Placement:
    """Return the resize and padding of a reference of `size` for sampling with `geometry`.

    `rule` is the reference_size input, and `initial_output_size` is the size that the reference was first encoded for.
    """
    if (rule := geometry.family.resolve_reference_size(rule)) == "original":
        resized = size if size.area <= MAX_REFERENCE_AREA else fit_area(size, MAX_REFERENCE_AREA)
        return Placement(resized, resized.round_up(geometry.family.size_multiple))
    matched_initially = matches_aspect(size, initial_output_size) and matches_aspect(
        initial_output_size, geometry.output_size
    )
    if rule == "match_sampler" and (matched_initially or matches_aspect(size, geometry.output_size)):
        return geometry.placement
    resized = fit_area(size, OFFICIAL_REFERENCE_AREA if rule == "official" else geometry.output_size.area)
    return Placement(resized, resized)
