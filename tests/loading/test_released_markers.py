"""A model as release 0.3.0 saved it. The markers are literal, so that a change to reader and writer fails."""

import torch

from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.verify.reference_pipeline import ImageJob
from harness import files

MARKERS = (
    "plumbline.variant.qwen-image-edit-2511",
    "plumbline.few_step.lightning.8",
    "model.diffusion_model.__index_timestep_zero__",
)


def test_released_markers_select_the_variant_and_schedule(server):
    tensors = files.convert_transformer(files.load_weights(server.get_pipeline_directory("qwen-image") / "transformer"))
    tensors = {f"model.diffusion_model.{key}": tensor for key, tensor in tensors.items()}
    tensors |= {marker: torch.empty(0) for marker in MARKERS}
    model_name = files.save_tensors(tensors, server.models_directory / "diffusion_models" / "released.safetensors")
    loader = files.build_files_loader(server, "qwen-image", model_name=model_name, variant="auto")
    messages = server.run_job(loader, ImageJob(size=Size(48, 32), steps=1)).get_messages("PlumblineLoadFiles")
    assert "qwen-image-edit-2511, lightning in 8 steps" in messages
