"""Sample with the toy family, in a copy of the pack that has it. Arguments: MODEL_FILE PIPELINE_DIR RESULT_FILE."""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from comfyui_plumbline.comfy_compat.startup import initialize_comfyui


@torch.inference_mode()
def main(model_file, directory, result_path):
    from comfyui_plumbline.conditioning.encode import encode_conditioning
    from comfyui_plumbline.core.sizes import Size
    from comfyui_plumbline.loading.files import load_files
    from comfyui_plumbline.models import VARIANTS
    from comfyui_plumbline.parallel.proxy import parallelize_model
    from comfyui_plumbline.sampling.sample import run_sampling
    from comfyui_plumbline.utils.messages import WARNING_PREFIX, capture_messages

    model, clip, vae = load_files(model_file, directory / "text_encoder", directory / "vae", dtype="fp32")
    encoded = encode_conditioning(VARIANTS["toy"], clip, vae, "a fox", "", Size(56, 40))
    with capture_messages() as messages:
        models = {"one": model, "two": parallelize_model(model, "cpu,cpu", "sequence")}
        latents = {name: run_sampling(model, *encoded, seed=0)["samples"] for name, model in models.items()}
    assert not any(line.startswith(WARNING_PREFIX) for line in messages), messages
    save_file(latents | {"text": encoded[0][0][0].contiguous()}, result_path)


if __name__ == "__main__":
    initialize_comfyui(cpu=True, use_pytorch_cross_attention=True)
    main(*map(Path, sys.argv[1:]))
