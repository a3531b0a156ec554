"""The TFLOP of a full-size 2.1 edit with three references, and of a second edit with another prompt and seed."""

import re

from common import VARIANTS, print_header, print_row

# isort: split
import meta_gpu
import torch
from comfy.ops import manual_cast
from meta_gpu import IMAGE_SIZE, META
from roofline import GPUS, count_kernels, count_teraflops

from comfyui_plumbline.conditioning.encoders import TextEncoderContext
from comfyui_plumbline.conditioning.images import SourceImage, to_image_tensor
from comfyui_plumbline.conditioning.tokenizer import tokenize_prompt
from comfyui_plumbline.core.sizes import Placement
from comfyui_plumbline.models.common.text_encoders import build_encoder_network
from comfyui_plumbline.models.qwen_image21.autoencoder import Autoencoder
from comfyui_plumbline.utils.checkpoint import Checkpoint
from comfyui_plumbline.verify.full_size import build_text_encoder
from comfyui_plumbline.verify.reference_pipeline import generate_random_image

VARIANT = VARIANTS["qwen-image-2.1"]
PROMPT = "A brass plumb bob hangs on a linen cord in a stonemason's workshop. Morning light, chisels on an oak bench."
REFERENCE_COUNT = 3
STEP_COUNTS = (4, 8, 40)
TRANSFORMERS_KEY_PREFIXES = r"language_model\.|^model\.(?=visual)"  # absent from ComfyUI's keys


def count_vae_teraflops() -> tuple[float, float]:
    """Return the cost of encoding one image, and of decoding one."""
    vae = Autoencoder(96, 144).to(META, torch.bfloat16)
    with count_kernels() as encode_cost:
        vae.encode(torch.empty(1, 4, *IMAGE_SIZE, device=META, dtype=torch.bfloat16))
    with count_kernels() as decode_cost:
        vae.decode(meta_gpu.build_latent(VARIANT.name).to(META, torch.bfloat16))
    return count_teraflops(encode_cost), count_teraflops(decode_cost)


def main() -> None:
    name, encoder, template = VARIANT.name, VARIANT.family.encoder, VARIANT.template
    weights = Checkpoint(name, build_text_encoder(VARIANT))
    weights = weights.rename_keys(lambda key: re.sub(TRANSFORMERS_KEY_PREFIXES, "", key))
    network = build_encoder_network(encoder, weights, {"dtype": torch.bfloat16, "device": META, "ops": manual_cast})
    images = [to_image_tensor(generate_random_image(IMAGE_SIZE, seed))[0] for seed in range(REFERENCE_COUNT)]
    references = [SourceImage(image).resize_lazily(Placement(IMAGE_SIZE, IMAGE_SIZE)) for image in images]
    model, (vae_encode, vae_decode) = meta_gpu.load_plumbline_model(name), count_vae_teraflops()
    rows = {}
    for label, prompt, uncached_count in (("First", PROMPT, REFERENCE_COUNT), ("Second", f"{PROMPT} At dusk.", 0)):
        with count_kernels() as encoder_cost:
            for text in (template.empty_negative, prompt):
                *prefix_tokens, prompt_tokens = tokenize_prompt(template, text, REFERENCE_COUNT)
                context = TextEncoderContext(
                    network, encoder, name, META, torch.bfloat16, tuple(prefix_tokens), references
                )
                states = context.embed_tokens(prompt_tokens, template.drop_count).states
        ((_, extras),) = meta_gpu.build_conditioning(name, REFERENCE_COUNT)
        states = torch.rand(states.shape).index_fill_(1, torch.arange(max(extras["image_slots"])), 0)  # a shared prefix
        first_step, step = map(count_teraflops, meta_gpu.count_steps(model, name, [[states, extras]]))
        stages = [count_teraflops(encoder_cost) + uncached_count * vae_encode, first_step - step, step, vae_decode]
        rows[label] = stages + [sum(stages) + (step_count - 1) * step for step_count in STEP_COUNTS]
    print_header("TFLOP", "Encode", "Prefix", "A step", "Decode", *(f"{count} steps" for count in STEP_COUNTS))
    for label, values in rows.items():
        print_row(f"{label} edit", *(f"{value:.1f}" for value in values))
    print_row("Ratio", *(f"{first / second:.2f}" for first, second in zip(*rows.values(), strict=True)))


if __name__ == "__main__":
    with meta_gpu.emulate_gpu(GPUS["RTX 4090"]):
        main()
