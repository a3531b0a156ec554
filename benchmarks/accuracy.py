"""The error against the official fp32 pipeline that bf16 and each built-in default cause, on tiny models."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from common import ROOT, VARIANTS, initialize_comfyui, print_header, print_row

initialize_comfyui(bf16_unet=False, bf16_vae=False)

import comfy.sample
import comfy.samplers
import matplotlib.pyplot as plt
import torch
from comfy.model_patcher import ModelPatcher
from comfy_extras.nodes_model_advanced import ModelSamplingAuraFlow

from comfyui_plumbline.conditioning.encode import encode_conditioning
from comfyui_plumbline.conditioning.images import to_image_tensor
from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.loading.pipeline import load_pipeline
from comfyui_plumbline.model_patches.attach import attach_sampling_config, get_sampling_config
from comfyui_plumbline.models.common.text_encoders import TOKENIZER_DIRECTORY
from comfyui_plumbline.sampling.decode import decode_latent
from comfyui_plumbline.sampling.sample import attach_true_cfg
from comfyui_plumbline.sampling.schedule import compute_latent_sigmas
from comfyui_plumbline.verify.reference_pipeline import (
    ImageJob,
    compute_relative_error,
    generate_random_image,
    generate_reference_image,
    load_reference_pipeline,
)
from comfyui_plumbline.verify.tiny_models import save_tiny_pipeline

JOB = ImageJob(size=Size(144, 144), steps=10, cfg=4)  # nine tokens a side: odd, like 1328
JOBS = {
    "qwen-image": JOB,
    "qwen-image-edit-2511": replace(JOB, references=[generate_random_image(Size(300, 150))]),
    "qwen-image-2.1": replace(JOB, size=Size(160, 160)),
    "z-image": JOB,
}
COLORS = {"Plumbline": "#1f77b4", "diffusers": "#d9a441", "Built-in": "#8c8c8c"}

ModelPatch = Callable[[ModelPatcher], ModelPatcher]


def measure_errors(name: str, directory: Path) -> Iterator[tuple[str, float]]:
    job, variant = JOBS[name], VARIANTS[name]
    expected = generate_reference_image(load_reference_pipeline(directory), job)
    images = {number: to_image_tensor(image) for number, image in enumerate(job.references, start=1)}

    def measure_error(dtype: str = "fp32", patch_model: ModelPatch = attach_true_cfg, sampler: str = "euler") -> float:
        model, clip, vae = load_pipeline(directory, dtype)
        positive, negative, latent = encode_conditioning(variant, clip, vae, job.prompt, "", job.size, images=images)
        model = patch_model(model)
        noise = comfy.sample.prepare_noise(latent["samples"], job.seed)
        sigmas = compute_latent_sigmas(model, latent, job.steps)
        inputs = comfy.samplers.sampler_object(sampler), sigmas, positive, negative, latent["samples"]
        samples = comfy.sample.sample_custom(model, noise, job.cfg, *inputs, disable_pbar=True)
        return compute_relative_error(
            decode_latent({"samples": samples}, vae, "keep")[0][..., : expected.shape[-1]], expected
        )

    def build_shift_patch(shift: float) -> ModelPatch:
        return lambda model: attach_true_cfg(ModelSamplingAuraFlow().patch_aura(model, shift)[0])

    def remove_wrappers(model: ModelPatcher) -> ModelPatcher:
        model = attach_true_cfg(model)
        model.wrappers.clear()
        return model

    def patch_as_2509(model: ModelPatcher) -> ModelPatcher:
        return attach_true_cfg(
            attach_sampling_config(model, replace(get_sampling_config(model), variant=VARIANTS["qwen-image-edit-2509"]))
        )

    yield "Plumbline, fp32", measure_error()
    yield "Plumbline, bf16", measure_error("bf16")
    yield (
        "diffusers, bf16",
        compute_relative_error(
            generate_reference_image(load_reference_pipeline(directory, torch.bfloat16), job), expected
        ),
    )
    if name == "qwen-image":
        yield "Built-in fixed shift of 3.1", measure_error(patch_model=build_shift_patch(3.1))
        yield "Built-in plain CFG", measure_error(patch_model=lambda model: model)
        yield "Built-in positions", measure_error(patch_model=remove_wrappers)
    elif name == "qwen-image-edit-2511":
        yield "Built-in without the t = 0 marker", measure_error(patch_model=patch_as_2509)
    elif name == "z-image":
        yield "Built-in shift of 3", measure_error(patch_model=build_shift_patch(3))
        yield "Built-in res_multistep", measure_error(sampler="res_multistep")


def save_plot(results: dict[str, dict[str, float]]) -> None:
    heights = [len(errors) for errors in results.values()]
    figure, panels = plt.subplots(
        len(results), sharex=True, figsize=(7.5, 6), height_ratios=heights, layout="constrained"
    )
    for panel, (name, errors) in zip(panels, results.items(), strict=True):
        colors = [next(color for prefix, color in COLORS.items() if label.startswith(prefix)) for label in errors]
        panel.barh(list(errors), list(errors.values()), color=colors, log=True)
        panel.set(xlim=(1e-7, 1), title=name)
        panel.invert_yaxis()
    panels[-1].set_xlabel("Relative L2 error against the official pipeline in fp32 (tiny models)")
    figure.savefig(ROOT / "docs" / "accuracy.png", dpi=100)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, torch.inference_mode():
        results = {
            name: dict(
                measure_errors(name, save_tiny_pipeline(VARIANTS[name], Path(directory, name), TOKENIZER_DIRECTORY))
            )
            for name in JOBS
        }
    print_header("Model", "Run", "Error")
    for model, errors in results.items():
        for index, (run, error) in enumerate(errors.items()):
            print_row("" if index else model, run, f"{error:.1e}" if error < 1e-4 else f"{error:.2%}")
    save_plot(results)
