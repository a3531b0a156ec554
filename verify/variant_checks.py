"""Checks that compare Plumbline with the reference pipeline on one variant's tiny model. Each sets its tolerance."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from comfy import model_management
from comfy.model_patcher import ModelPatcher
from safetensors.torch import save_file

from ..conditioning.encode import encode_conditioning
from ..conditioning.images import to_image_tensor
from ..conditioning.latent import Latent
from ..core.sizes import Size
from ..core.variants import Variant
from ..loading.components import PipelineComponents
from ..loading.controlnet import apply_controlnet
from ..loading.lora import load_lora
from ..loading.pipeline import load_pipeline
from ..loading.transformer import load_transformer
from ..model_patches.attach import attach_sampling_config, get_sampling_config
from ..models.common.text_encoders import TOKENIZER_DIRECTORY
from ..sampling.decode import decode_latent
from ..sampling.sample import attach_nag, run_sampling
from ..utils.checkpoint import Tensors
from . import controlnets, files
from .reference_pipeline import (
    ImageJob,
    compute_max_error,
    compute_relative_error,
    generate_random_image,
    generate_reference_image,
    generate_reference_latent,
    load_reference_pipeline,
)
from .report import CheckResult
from .tiny_models import save_tiny_pipeline

FP32_TOLERANCE = 1e-4  # the documented bound on the relative error in fp32
ROUNDING_TOLERANCE = 1e-5  # the same arithmetic in another order

_TOLERANCE_FACTOR = 2  # two independent rounding errors of equal size sum to 1.4 times one; the rest is margin
_HEAD_COUNT = 6  # the minimum at which every format can quantize every layer
_BASIC_JOB = ImageJob(steps=2)

ModelTransform = Callable[[ModelPatcher], ModelPatcher]


def skip_transform(model: ModelPatcher) -> ModelPatcher:
    return model


class VariantChecker:
    """`check_fp32` and `check_parallel` run a job with CFG and references. The other checks use neither."""

    def __init__(self, variant: Variant, parent_directory: Path) -> None:
        self.variant, self.directory = variant, parent_directory / variant.name
        self.pipeline = load_reference_pipeline(
            save_tiny_pipeline(variant, self.directory, TOKENIZER_DIRECTORY, _HEAD_COUNT)
        )
        self.weights = {key: tensor.clone() for key, tensor in self.pipeline.transformer.state_dict().items()}
        self.dtype = "fp32" if model_management.get_torch_device().type == "cpu" else "auto"  # for quantized files
        references = [generate_random_image(Size(300, 240), 1), generate_random_image(Size(200, 400), 2)][
            : variant.max_references
        ]
        size = Size(320, 256) if references else Size(112, 80)
        if variant.get_frame_count(0, "a fox", starts_from_image=False) > 1:  # each frame is as large as the reference
            references = [generate_random_image(size := Size(80, 48), 1, "RGBA")]
        self.cfg_job = ImageJob(size=size, steps=2, cfg=3, negative_prompt="blur", references=references)
        self._components: dict[str, PipelineComponents] = {}
        self._controlnet_cases: dict[str, tuple[Path, torch.Tensor]] = {}
        self._quantized_cases: dict[str, tuple[Path, torch.Tensor]] = {}

    def check_fp32(self) -> CheckResult:
        expected = generate_reference_image(self.pipeline, self.cfg_job)
        image = decode_latent(self._single_device_latent, self.load_components("fp32").vae, "keep")[0]
        return CheckResult(compute_relative_error(image[..., : expected.shape[-1]], expected), FP32_TOLERANCE)

    def check_parallel(self, parallelize: ModelTransform) -> CheckResult:
        components = self.load_components("fp32")
        parallel_latent = self.sample_latent(parallelize(components.model), components, self.cfg_job)
        return CheckResult(
            compute_max_error(parallel_latent["samples"], self._single_device_latent["samples"]), ROUNDING_TOLERANCE
        )

    def check_bf16(self) -> CheckResult:
        """Compare in bf16, with a tolerance proportional to the reference pipeline's bf16 error."""
        components = self.load_components("bf16")
        latent = self.sample_latent(components.model, components)
        decode_latent(latent, components.vae)  # raises if the VAE overflows
        return CheckResult(
            compute_relative_error(_get_samples(latent), self._reference_latent),
            _TOLERANCE_FACTOR * self._reference_bf16_error,
        )

    def check_attention_guidance(self, dtype: str) -> CheckResult:
        """Check that NAG with the prompt as its negative is a no-op, which requires a correct log-sum-exp kernel."""
        components, job = self.load_components(dtype), replace(_BASIC_JOB, negative_prompt=_BASIC_JOB.prompt)
        error = compute_relative_error(
            _get_samples(self.sample_latent(attach_nag(components.model), components, job)), self._reference_latent
        )
        return CheckResult(error, FP32_TOLERANCE if dtype == "fp32" else _TOLERANCE_FACTOR * self._reference_bf16_error)

    def check_lora(self, transform: ModelTransform = skip_transform) -> CheckResult:
        components = self.load_components("fp32")
        latent = self.sample_latent(transform(load_lora(components.model, self._lora[0])), components)
        return CheckResult(compute_relative_error(_get_samples(latent), self._reference_lora_latent), FP32_TOLERANCE)

    def check_lora_swap(self, transform: ModelTransform = skip_transform) -> CheckResult:
        """Check that a second run reuses no cached state from the first run's LoRA."""
        components = self.load_components("fp32")
        self.sample_latent(transform(load_lora(components.model, self._other_lora)), components)
        return self.check_lora(transform)

    def check_quantized(self, weight_format: str, transform: ModelTransform = skip_transform) -> CheckResult:
        """Compare with the reference pipeline on the dequantized weights, both with a LoRA."""
        error = compute_relative_error(
            self.sample_quantized(weight_format, transform), self._prepare_quantized_case(weight_format)[1]
        )
        return CheckResult(error, self.compute_tolerance(weight_format))

    def sample_quantized(self, weight_format: str, transform: ModelTransform = skip_transform) -> torch.Tensor:
        components = self.load_components(self.dtype)
        model = load_transformer(
            self._prepare_quantized_case(weight_format)[0],
            self.variant,
            self.dtype,
            components.model.model.latent_format,
        )
        model = load_lora(attach_sampling_config(model, get_sampling_config(components.model)), self._lora[0])
        return _get_samples(self.sample_latent(transform(model), components))

    def check_controlnet(self, controlnet_kind: str, transform: ModelTransform = skip_transform) -> CheckResult:
        components, control_inputs = self.load_components("fp32"), controlnets.build_controlnet_inputs(controlnet_kind)
        # The token grid is odd if the family allows it.
        job = ImageJob(size=Size(5, 3).scale_by(self.variant.family.size_multiple), steps=2)
        if controlnet_kind not in self._controlnet_cases:
            controlnet = controlnets.build_tiny_controlnet(controlnet_kind, self.pipeline.transformer)
            path = controlnets.save_controlnet(controlnet, self.directory / f"{controlnet_kind}.safetensors")
            self._controlnet_cases[controlnet_kind] = (
                path,
                controlnets.generate_controlnet_reference(self.pipeline, job, (controlnet, control_inputs)),
            )
        path, expected = self._controlnet_cases[controlnet_kind]
        model = apply_controlnet(components.model, components.vae, path, **control_inputs.to_node_inputs())
        image = decode_latent(self.sample_latent(transform(model), components, job), components.vae, "keep")[0]
        return CheckResult(compute_relative_error(image[..., : expected.shape[-1]], expected), FP32_TOLERANCE)

    def compute_tolerance(self, weight_format: str) -> float:
        """Return a tolerance based on the weight quantization error, since fast kernels also quantize the inputs."""
        quantization_error = compute_relative_error(
            self._reference_lora_latent, self._prepare_quantized_case(weight_format)[1]
        )
        if self.dtype != "fp32":
            return _TOLERANCE_FACTOR * (quantization_error + self._reference_bf16_error)
        return (
            _TOLERANCE_FACTOR * quantization_error
            if files.FORMATS[weight_format].always_quantizes_inputs
            else FP32_TOLERANCE
        )

    def load_components(self, dtype: str) -> PipelineComponents:
        if dtype not in self._components:
            self._components[dtype] = load_pipeline(self.directory, dtype)
        return self._components[dtype]

    def sample_latent(self, model: ModelPatcher, components: PipelineComponents, job: ImageJob = _BASIC_JOB) -> Latent:
        images = {number: to_image_tensor(image) for number, image in enumerate(job.references, start=1)}
        encoded = encode_conditioning(
            self.variant, components.clip, components.vae, job.prompt, job.negative_prompt, job.size, 1, images
        )
        return run_sampling(model, *encoded, job.seed, job.steps, job.cfg)

    def _prepare_quantized_case(self, weight_format: str) -> tuple[Path, torch.Tensor]:
        """Return the quantized file's path, and its expected latent with the LoRA."""
        if weight_format not in self._quantized_cases:
            family, path = self.variant.family, self.directory / f"{weight_format}.safetensors"
            bf16_weights = {
                key: tensor.bfloat16() for key, tensor in files.to_single_file(family, self.weights).items()
            }
            stored, dequantized = files.quantize_state_dict(bf16_weights, weight_format)
            save_file(stored, path)
            self._quantized_cases[weight_format] = (
                path,
                self._generate_lora_reference(files.to_diffusers(family, dequantized, self.weights)),
            )
        return self._quantized_cases[weight_format]

    def _generate_lora_reference(self, weights: Tensors) -> torch.Tensor:
        transformer = self.pipeline.transformer
        transformer.load_state_dict(weights | {key: weights[key] + delta for key, delta in self._lora[1].items()})
        try:
            return generate_reference_latent(self.pipeline, _BASIC_JOB)
        finally:
            transformer.load_state_dict(self.weights)

    def _save_lora(self, seed: int) -> tuple[Path, Tensors]:
        lora, deltas = files.build_random_lora(self.weights, seed)
        save_file(lora, path := self.directory / f"lora-{seed}.safetensors")
        return path, deltas

    @cached_property
    def _lora(self) -> tuple[Path, Tensors]:
        return self._save_lora(seed=1)

    @cached_property
    def _other_lora(self) -> Path:
        return self._save_lora(seed=2)[0]

    @cached_property
    def _single_device_latent(self) -> Latent:
        return self.sample_latent(self.load_components("fp32").model, self.load_components("fp32"), self.cfg_job)

    @cached_property
    def _reference_latent(self) -> torch.Tensor:
        return generate_reference_latent(self.pipeline, _BASIC_JOB)

    @cached_property
    def _reference_lora_latent(self) -> torch.Tensor:
        return self._generate_lora_reference(self.weights)

    @cached_property
    def _reference_bf16_error(self) -> float:
        return compute_relative_error(
            generate_reference_latent(load_reference_pipeline(self.directory, torch.bfloat16), _BASIC_JOB),
            self._reference_latent,
        )


def _get_samples(latent: Latent) -> torch.Tensor:
    """Return the samples on the CPU, without the frame axis that some families have."""
    return latent["samples"].squeeze(2).cpu()
