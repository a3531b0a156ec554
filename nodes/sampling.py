"""The Sampler, True CFG, Scheduler and Decode nodes."""

from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE
from comfy_api.latest import io
from torch import Tensor

from ..conditioning.latent import Latent
from ..conditioning.prompt import Conditioning
from ..sampling.decode import ALPHA_RULES, decode_latent
from ..sampling.sample import NOISE_DEVICES, attach_true_cfg, run_sampling
from ..sampling.schedule import MAX_STEPS, SCHEDULES, compute_latent_sigmas
from .base import MODEL_INPUT, build_schema, run_with_messages

_LATENT = io.Latent.Input("latent", tooltip="The latent to sample. Its size sets Qwen's shift.")
_STEPS = io.Int.Input(
    "steps", default=0, min=0, max=MAX_STEPS, tooltip="0 is the model's default, or its distilled LoRA's."
)
_DENOISE = io.Float.Input(
    "denoise", default=1.0, min=0.0, max=1.0, step=0.01, tooltip="Below 1, keeps some of the starting image."
)
_SCHEDULE = io.Combo.Input(
    "schedule",
    list(SCHEDULES),
    tooltip="auto is a distilled file's schedule, else that of a ModelSampling node (model), else the official one.",
)


class SamplerNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            "PlumblineSampler",
            "Sampler (Plumbline)",
            "Samples with the official schedule, true CFG and Euler steps.",
            ["qwen sampler", "z-image sampler", "ksampler", "true cfg"],
            inputs=[
                MODEL_INPUT,
                io.Conditioning.Input("positive", tooltip="The conditioning to generate."),
                io.Conditioning.Input(
                    "negative", tooltip="The conditioning to guide away from, with true CFG or Plumbline Negative."
                ),
                _LATENT,
                io.Int.Input(
                    "seed",
                    default=0,
                    min=0,
                    max=2**64 - 1,
                    control_after_generate=True,
                    tooltip="The seed of the initial noise.",
                ),
                _STEPS,
                io.Float.Input(
                    "true_cfg_scale",
                    default=0.0,
                    min=0.0,
                    max=100.0,
                    step=0.1,
                    tooltip="0 is the model's default, 1 is off. Z-Image's official guidance_scale is this minus 1.",
                ),
                _DENOISE,
                _SCHEDULE,
                io.Sigmas.Input("sigmas", optional=True, tooltip="Replaces steps, denoise and schedule."),
                io.Combo.Input(
                    "noise_device",
                    list(NOISE_DEVICES),
                    optional=True,
                    advanced=True,
                    tooltip="cpu is ComfyUI's noise. gpu is what diffusers draws from a CUDA generator.",
                ),
                io.Float.Input(
                    "variety",
                    default=0.0,
                    min=0.0,
                    max=10.0,
                    step=0.05,
                    optional=True,
                    tooltip="Makes seeds differ more, by noise on the prompt in the first steps. 0 is off.",
                ),
            ],
            outputs=[io.Latent.Output(tooltip="The sampled latent, for Plumbline Decode.")],
        )

    @classmethod
    def execute(
        cls,
        model: ModelPatcher,
        positive: Conditioning,
        negative: Conditioning,
        latent: Latent,
        seed: int,
        steps: int,
        true_cfg_scale: float,
        denoise: float,
        schedule: str,
        sigmas: Tensor | None = None,
        noise_device: str = "cpu",
        variety: float = 0,
    ) -> io.NodeOutput:
        return run_with_messages(
            lambda: run_sampling(
                model,
                positive,
                negative,
                latent,
                seed,
                steps,
                true_cfg_scale,
                denoise,
                schedule,
                sigmas,
                noise_device,
                variety,
            )
        )


class TrueCFGNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        cap = "Z-Image only. Caps the guided prediction's norm at this multiple of the positive's. 0 is off."
        stop = "Z-Image only. Guidance stops once 1 - sigma passes this. 1 is off."
        return build_schema(
            "PlumblineTrueCFG",
            "True CFG (Plumbline)",
            "Gives built-in samplers the model's official guidance rule. Their cfg is then the true CFG scale.",
            ["qwen cfg", "cfg norm", "cfg truncation", "guidance"],
            inputs=[
                MODEL_INPUT,
                io.Float.Input("cfg_normalization", default=0.0, min=0.0, max=100.0, step=0.01, tooltip=cap),
                io.Float.Input("cfg_truncation", default=1.0, min=0.0, max=1.0, step=0.01, tooltip=stop),
            ],
            outputs=[io.Model.Output(tooltip="The model with the rule, for any sampler.")],
        )

    @classmethod
    def execute(cls, model: ModelPatcher, cfg_normalization: float, cfg_truncation: float) -> io.NodeOutput:
        return run_with_messages(lambda: attach_true_cfg(model, cfg_normalization, cfg_truncation))


class SchedulerNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            "PlumblineScheduler",
            "Scheduler (Plumbline)",
            "The official sigmas for this model and size, for SamplerCustom.",
            ["qwen sigmas", "z-image sigmas", "dynamic shift", "flow match scheduler"],
            inputs=[MODEL_INPUT, _LATENT, _STEPS, _DENOISE, _SCHEDULE],
            outputs=[io.Sigmas.Output(tooltip="One sigma for each step, and a final 0.")],
        )

    @classmethod
    def execute(cls, model: ModelPatcher, latent: Latent, steps: int, denoise: float, schedule: str) -> io.NodeOutput:
        return run_with_messages(lambda: compute_latent_sigmas(model, latent, steps, denoise, schedule))


class DecodeNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = "auto gives RGBA for layers, and for a 2.1 image with a transparent area. Otherwise RGB."
        return build_schema(
            "PlumblineDecode",
            "Decode (Plumbline)",
            "Decodes a latent to exactly the requested size, with transparency where there is some.",
            ["vae decode", "rgba", "transparent", "qwen decode"],
            inputs=[
                io.Latent.Input("samples", tooltip="A sampled latent."),
                io.Vae.Input("vae", tooltip="The model's VAE."),
                io.Combo.Input("alpha", list(ALPHA_RULES), tooltip=tooltip),
            ],
            outputs=[io.Image.Output(tooltip="The image."), io.Mask.Output(tooltip="1 where it is transparent.")],
        )

    @classmethod
    def execute(cls, samples: Latent, vae: VAE, alpha: str) -> io.NodeOutput:
        return run_with_messages(lambda: decode_latent(samples, vae, alpha))
