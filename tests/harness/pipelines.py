"""Tiny four-block pipelines and their ControlNets, run in this process."""

from functools import cache

from comfyui_plumbline.conditioning.encode import encode_conditioning
from comfyui_plumbline.conditioning.images import to_image_tensor
from comfyui_plumbline.conditioning.model_config import get_model_config
from comfyui_plumbline.loading.controlnet import apply_controlnet
from comfyui_plumbline.loading.pipeline import load_pipeline
from comfyui_plumbline.model_patches.attach import get_sampling_config
from comfyui_plumbline.sampling.decode import decode_latent
from comfyui_plumbline.sampling.sample import run_sampling
from comfyui_plumbline.verify.controlnets import (
    CONTROLNET_VARIANTS,
    build_controlnet_inputs,
    build_tiny_controlnet,
    save_controlnet,
)
from comfyui_plumbline.verify.reference_pipeline import load_reference_pipeline

from .tiny_models import get_tiny_pipeline


class PipelineHarness:
    def __init__(self, root):
        self.root = root
        self.load_components, self.load_reference_pipeline, self.get_controlnet = map(
            cache, (self._load_components, self._load_reference_pipeline, self._create_controlnet)
        )

    def get_pipeline_directory(self, name):
        return get_tiny_pipeline(name, heads=2, depth=4)

    def _load_components(self, name, dtype="fp32"):
        return load_pipeline(self.get_pipeline_directory(name), dtype)

    def _load_reference_pipeline(self, name):
        return load_reference_pipeline(self.get_pipeline_directory(name))

    def _create_controlnet(self, kind, seed=7):
        """Return a diffusers ControlNet and its file.

        Z-Image's 2.0 gets four blocks, since its special case applies only with more blocks than the refiner has.
        """
        controlnet = build_tiny_controlnet(
            kind, self.load_reference_pipeline(CONTROLNET_VARIANTS[kind]).transformer, 4 if "2.0" in kind else 2, seed
        )
        return controlnet, save_controlnet(controlnet, self.root / f"{kind} {seed}.safetensors")

    def apply_controlnet(self, kind, guide=None, model=None, path=None, **inputs):
        components = self.load_components(CONTROLNET_VARIANTS[kind])
        inputs = (guide or build_controlnet_inputs(kind)).to_node_inputs() | inputs
        return apply_controlnet(
            model or components.model, path=path or self.get_controlnet(kind)[1], **{"vae": components.vae} | inputs
        )

    def _get_components(self, model):
        return self.load_components(get_sampling_config(model).variant.name.removesuffix("-control"))

    def encode_job(self, model, job, **inputs):
        variant = get_sampling_config(model).variant
        _, clip, vae = self._get_components(model)
        images = {number: to_image_tensor(reference) for number, reference in enumerate(job.references, start=1)}
        inputs = {"output_size": job.size, "batch_size": job.batch_size, "images": images} | inputs
        inputs |= {"tiling": get_model_config(model).tiling}
        return encode_conditioning(variant, clip, vae, job.prompt, job.negative_prompt, **inputs)

    def sample_latent(self, model, job, **inputs):
        return run_sampling(model, *self.encode_job(model, job, **inputs), job.seed, job.steps, job.cfg)

    def sample_tensor(self, model, job, **inputs):
        return self.sample_latent(model, job, **inputs)["samples"]

    def generate_image(self, model, job, **inputs):
        return self.decode_latent(model, self.sample_latent(model, job, **inputs))

    def decode_latent(self, model, latent, alpha="keep"):
        return decode_latent(latent, self._get_components(model).vae, alpha)[0]
