"""A ControlNet's input images, and their encoding into a hint at any sampled size."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from comfy.latent_formats import LatentFormat
from comfy.sd import VAE

from ..cache.digest import hash_tensors
from ..core.geometry import LatentGeometry
from ..core.hints import HintFormat
from ..core.images import check_image
from ..core.sizes import check_aspect, matches_aspect
from ..core.variants import Family
from ..utils.messages import log_info
from .encoders import build_vae_input, encode_image_latent, encode_latent_cached
from .images import ResizedImage, SourceImage, downsample_mask, get_image_size, resize_and_pad, to_image_tensor
from .latent import read_batch_mask


@dataclass(frozen=True, eq=False)
class ControlImages:
    """The inputs of one Plumbline ControlNet node. Each tensor is a batch."""

    vae: VAE
    image: torch.Tensor | None
    inpaint_image: torch.Tensor | None
    mask: torch.Tensor | None

    @property
    def primary_image(self) -> torch.Tensor:
        """The image that the output is aligned with."""
        return next(batch for batch in (self.inpaint_image, self.image) if batch is not None)[0]

    def validate_images(self) -> "ControlImages":
        if self.image is None and self.inpaint_image is None:
            raise ValueError("Plumbline ControlNet has no image. Connect image, or inpaint_image and mask.")
        for input_name, images in (("image", self.image), ("inpaint_image", self.inpaint_image)):
            if images is not None:
                check_image(images, input_name)
        check_aspect(get_image_size(self.primary_image), "The control image")
        if self.mask is None:
            if self.inpaint_image is not None:
                raise ValueError("inpaint_image needs a mask of the area to repaint. Connect one, or use image.")
            return self
        if (
            mask := read_batch_mask(self.mask, self.image if self.inpaint_image is None else self.inpaint_image)
        ).max() < 0.5:
            raise ValueError("The mask is too faint: a ControlNet repaints only values above 0.5. Paint it opaque.")
        return replace(self, mask=mask)

    def adapt_to_format(self, hint_format: HintFormat, name: str) -> "ControlImages":
        """Return the inputs for `hint_format`. Raise ValueError for any that the ControlNet `name` would ignore."""
        if "masked" not in hint_format.parts and self.mask is not None:
            raise ValueError(f"{name} cannot inpaint. Disconnect inpaint_image and mask, or choose one that can.")
        if "image" in hint_format.parts:
            if self.mask is not None and self.inpaint_image is None:
                raise ValueError("The mask has no image to repaint. Connect inpaint_image, or remove the mask.")
            return self
        if self.mask is None or (self.image is not None and self.inpaint_image is not None):
            raise ValueError(
                f"{name} only inpaints. Connect inpaint_image and mask alone, and connect a control image to a second "
                "Plumbline ControlNet with a Union file."
            )
        return ControlImages(
            self.vae, None, self.image if self.inpaint_image is None else self.inpaint_image, self.mask
        )

    def encode_hint(
        self, hint_format: HintFormat, geometry: LatentGeometry, latent_format: LatentFormat
    ) -> torch.Tensor:
        """Return the normalized hint, with a batch size of 1 or one element for each of `geometry.batch_indices`."""
        parts, image_indices = {}, [_get_image_indices(batch, geometry) for batch in (self.image, self.inpaint_image)]
        if self.image is not None:
            resized_images = (SourceImage(self.image[index]).fit_to_geometry(geometry) for index in image_indices[0])
            parts["image"] = latent_format.process_in(
                torch.cat([encode_image_latent(self.vae, geometry.family, image) for image in resized_images])
            )
        if self.inpaint_image is not None and self.mask is not None:
            masks = [_binarize_mask(self.mask[index % len(self.mask)], geometry) for index in image_indices[1]]
            vae_scale = geometry.family.vae_scale
            resized_images = (
                SourceImage(self.inpaint_image[index]).fit_to_geometry(geometry) for index in image_indices[1]
            )
            encoded = [
                _encode_masked_image(self.vae, geometry.family, *pair, hint_format)
                for pair in zip(resized_images, masks, strict=True)
            ]
            parts["masked"] = latent_format.process_in(torch.cat(encoded))
            keep_mask = ~torch.stack(masks)[:, ::vae_scale, ::vae_scale]
            parts["kept"] = keep_mask.reshape(len(masks), 1, *parts["masked"].shape[2:]).to(parts["masked"])
        zeros, batch_size = torch.zeros_like(next(iter(parts.values()))[:1]), max(map(len, image_indices))
        ordered_parts = [parts.get(name, zeros[:, :1] if name == "kept" else zeros) for name in hint_format.parts]
        hint = torch.cat([part.expand(batch_size, *part.shape[1:]) for part in ordered_parts], dim=1)
        return hint[..., : geometry.latent_size.height, : geometry.latent_size.width]


def _get_image_indices(images: torch.Tensor | None, geometry: LatentGeometry) -> list[int]:
    """Return the index into `images` for each batch element, or [0] if there is only one image."""
    if images is None:
        return []
    if not matches_aspect(size := get_image_size(images[0]), geometry.root.output_size):
        log_info(f"The {size} control image is stretched to {geometry.root.output_size}.")
    if (indices := geometry.get_image_indices(len(images))) is None:
        raise ValueError(
            f"There are {len(images)} control images for a batch of {geometry.batch_size}. Connect one image, or set "
            "batch_size to a multiple of the image count."
        )
    return indices if len(images) > 1 else [0]


def _binarize_mask(mask_HW: torch.Tensor, geometry: LatentGeometry) -> torch.Tensor:
    """Resize `mask_HW` like an image and threshold it at 0.5, as the official pipelines do.

    They then sample one pixel per latent pixel, which can miss a thin stroke, so such a stroke is expanded to whole
    latent pixels.
    """
    mask_HW = SourceImage(mask_HW[..., None]).crop_to_tile(geometry).pixels[..., 0]
    vae_scale = geometry.family.vae_scale
    repainted = to_image_tensor(resize_and_pad(mask_HW[..., None], geometry.placement))[0, ..., 0] >= 0.5
    near_sampled_pixel = F.max_pool2d(repainted[None, ::vae_scale, ::vae_scale].float(), 3, stride=1, padding=1)[0] > 0
    missed = (downsample_mask(mask_HW[None], geometry.placement, vae_scale)[0, 0] >= 0.5) & ~near_sampled_pixel
    return repainted | missed.repeat_interleave(vae_scale, 0).repeat_interleave(vae_scale, 1)


def _encode_masked_image(
    vae: VAE, family: Family, image: ResizedImage, repainted_HW: torch.Tensor, hint_format: HintFormat
) -> torch.Tensor:
    """Encode `image` with `repainted_HW` filled. The fill follows 8-bit rounding, which cannot represent 0.5."""
    fill = torch.tensor([hint_format.fill] * 3 + [1.0])[: len(family.image_mode)]
    key = image.cache_key, hash_tensors(repainted_HW, fill)
    return encode_latent_cached(
        vae, key, lambda: torch.where(repainted_HW[..., None], fill, build_vae_input(family, image))
    )
