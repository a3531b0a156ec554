"""Train a tiny Z-Image on colored shapes, and measure the effect of negatives, weights, regions and tiles on it.

A formula and its test can share a mistake, which random weights would hide. Here a prompt lists colors, and each of an
image's four shapes has one drawn from that list. The weights and grids of the images are saved in output/.
"""

import argparse

from common import OUTPUT_DIRECTORY, Conditioning, add_prompt_weights, add_region, load_model, print_header, print_row

# isort: split
import comfy.latent_formats
import diffusers
import torch
import torch.nn.functional as F
from comfy.model_patcher import ModelPatcher
from torch import Tensor
from torchvision.utils import save_image

from comfyui_plumbline.sampling.sample import attach_nag, run_sampling
from comfyui_plumbline.sampling.tiling.attach import enable_tiling

MODEL_DIRECTORY = OUTPUT_DIRECTORY / "shapes"
COLORS, SIDE, BATCH_SIZE, IMAGE_COUNT = ("red", "green", "blue"), 16, 24, 48
EMBEDDINGS = torch.randn(len(COLORS), 32, generator=torch.Generator().manual_seed(0))
RGB_TO_LATENT = torch.linalg.qr(torch.randn(16, 3, generator=torch.Generator().manual_seed(1)))[0] * 3


class IdentityLatentFormat(comfy.latent_formats.LatentFormat):
    latent_channels = 16


def draw_scene(colors: Tensor) -> Tensor:
    """Return a (3, SIDE, SIDE) image in [-1, 1]: a disc or a square in each quadrant, on a gray gradient."""
    positions = torch.cartesian_prod(*[torch.arange(SIDE) + 0.5] * 2).view(SIDE, SIDE, 2)
    image = ((positions / SIDE - 0.5) @ (0.5 * torch.randn(2)) + 0.2 * torch.randn(())).repeat(3, 1, 1)
    for quadrant in torch.cartesian_prod(*[torch.tensor([0.25, 0.75])] * 2):
        distance = (positions - SIDE * quadrant - torch.rand(2) + 0.5).norm(
            2 if torch.rand(()) < 0.5 else torch.inf, -1
        )
        color = 2.0 * F.one_hot(colors[torch.randint(len(colors), ())], 3) - 1
        image = image.lerp(color[:, None, None], (3.2 - distance).clamp(0, 1))
    return image


def train_model(steps: int) -> None:
    torch.manual_seed(0)
    config = {"dim": 128, "n_heads": 1, "n_kv_heads": 1, "n_layers": 3, "n_refiner_layers": 1, "cap_feat_dim": 32}
    module = diffusers.ZImageTransformer2DModel(**config)
    for token in (module.x_pad_token, module.cap_pad_token):
        torch.nn.init.normal_(token)
    optimizer = torch.optim.AdamW(module.parameters(), betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps, cycle_momentum=False)
    for step in range(steps):
        prompts = [torch.randint(3, (int(torch.randint(1, 5, ())),)) for _ in range(BATCH_SIZE)]
        clean = torch.einsum("lc,bchw->blhw", RGB_TO_LATENT, torch.stack(list(map(draw_scene, prompts))))
        noise, sigma = torch.randn_like(clean), torch.rand(BATCH_SIZE) ** 0.4  # colors are chosen at high sigmas
        noisy = clean.lerp(noise, sigma.view(-1, 1, 1, 1))
        (output,) = module(
            list(noisy[:, :, None]), 1 - sigma, [EMBEDDINGS[words] for words in prompts], return_dict=False
        )
        loss = F.mse_loss(torch.stack(output)[:, :, 0], clean - noise)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
        if step % 100 == 0:
            print(f"Step {step}: loss {loss.item():.3f}", flush=True)
    module.save_pretrained(MODEL_DIRECTORY)


def encode_prompt(text: str) -> Conditioning:
    return [[EMBEDDINGS[[COLORS.index(word) for word in text.split()]][None], {}]]


def add_half_regions(conditioning: Conditioning, strength: float) -> Conditioning:
    """Add a red region on the left half, and a blue one on the right."""
    left_mask = (torch.arange(SIDE) < SIDE // 2).float().expand(SIDE, -1)
    conditioning = add_region(conditioning, encode_prompt("red"), left_mask, strength)
    return add_region(conditioning, encode_prompt("blue"), 1 - left_mask, strength)


def sample_images(model: ModelPatcher, positive: Conditioning, negative: str = "red", width: int = SIDE) -> Tensor:
    latent = {"samples": torch.zeros(IMAGE_COUNT, 16, SIDE, width)}
    samples = run_sampling(model, positive, encode_prompt(negative), latent, seed=0, true_cfg_scale=1)["samples"]
    return torch.einsum("cl,blhw->bchw", RGB_TO_LATENT.pinverse(), samples)


def format_red_fractions(images: Tensor) -> list[str]:
    """Format the fraction of red shapes on the left and on the right, by the color at each quadrant's center."""
    is_red = images[..., SIDE // 4 :: SIDE // 2, SIDE // 4 :: SIDE // 2].argmax(1) == 0
    return [f"{fraction:.0%}" for fraction in is_red.float().mean((0, 1)).tolist()]


def format_largest_gradient(images: Tensor) -> str:
    """Format the largest median difference between adjacent background columns, in 8-bit levels."""
    return f"{127.5 * images[:, :, [0, -1]].diff().abs().flatten(0, 2).median(0).values.max():.1f}"


def report_tiles(model: ModelPatcher) -> None:
    """Sample from pure noise, which is the worst case for seams."""
    positive = encode_prompt("red blue")
    single_tile = sample_images(model, positive)
    cases = {
        "One tile": single_tile,
        "Two images, concatenated": torch.cat([single_tile[..., :-2], single_tile.roll(1, 0)[..., 2:]], dim=-1),
        "Plumbline Tiles": sample_images(enable_tiling(model, 8 * SIDE, 32), positive, width=2 * SIDE - 4),
    }
    print_header("Image", "Largest step in the background")
    for name, images in cases.items():
        print_row(name, format_largest_gradient(images))
    save_grid([images[:6] for images in list(cases.values())[1:]], "tiles.png")


def save_grid(rows: list[Tensor], name: str) -> None:
    save_image(F.interpolate(torch.cat(rows), scale_factor=5) / 2 + 0.5, MODEL_DIRECTORY / name, nrow=len(rows[0]))


def report_steering(model: ModelPatcher) -> None:
    positive = encode_prompt("red blue")
    cases = {
        "red blue": sample_images(model, positive),
        "Negative: red": sample_images(attach_nag(model), positive),
        "Negative: blue": sample_images(attach_nag(model), positive, "blue"),
        "red red blue": sample_images(model, encode_prompt("red red blue")),
        **{
            f"(red:{w}) blue": sample_images(model, add_prompt_weights(positive, torch.tensor([w, 1.0])))
            for w in (2, 0.5, 0)
        },
        **{f"Red left, blue right, at {n}": sample_images(model, add_half_regions(positive, n)) for n in (1, 4)},
    }
    print_header("Prompt", "Red shapes on the left", "On the right")
    for name, images in cases.items():
        print_row(name, *format_red_fractions(images))
    save_grid([images[:12] for images in cases.values()], "steering.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--steps", type=int, default=1000, help="training steps, unless output/ has the weights already"
    )
    steps = parser.parse_args().steps
    if not (MODEL_DIRECTORY / "config.json").exists():
        train_model(steps)
    with torch.inference_mode():
        model = load_model(MODEL_DIRECTORY, "z-image-turbo", "fp32", latent_format=IdentityLatentFormat())
        report_steering(model)
        report_tiles(model)
