"""The prompts that are timed: one job, with the built-in nodes and with Plumbline's."""

from dataclasses import dataclass
from typing import Any

from ..core.variants import Variant
from .server import Prompt


@dataclass(frozen=True)
class PromptSettings:
    variant: Variant
    files: dict[str, str]  # the inputs of Plumbline Load Files
    clip_type: str  # as the built-in CLIPLoader names the text encoder
    steps: int
    side: int = 1024
    seed: int = 0
    text: str = ""
    photo: str | None = None  # the reference image of an edit
    loras: tuple[str, ...] = ()
    lora_strength: float = 1


def build_builtin_prompt(request: PromptSettings) -> Prompt:
    """Return the official template's graph. Node ids name the stages, and match those of Plumbline's graph."""
    files, side, text = request.files, request.side, request.text
    prompt = {
        "load": _build_node("UNETLoader", unet_name=files["model_name"], weight_dtype="default"),
        "load clip": _build_node("CLIPLoader", clip_name=files["clip_name"], type=request.clip_type),
        "load vae": _build_node("VAELoader", vae_name=files["vae_name"]),
    }
    model = _add_loras(prompt, request, "LoraLoaderModelOnly", strength_model=request.lora_strength)
    clip, vae, photo = ["load clip", 0], ["load vae", 0], ["load photo", 0]
    if request.variant.family.encoder.has_image_slots:  # the 2.1 encoder also makes the negative and the latent
        inputs = {"prompt": text, "negative_prompt": "", "resolution": side, "images.image_1": photo}
        prompt["encode"] = _build_node("TextEncodeQwenImage21", clip=clip, vae=vae, **inputs)
        negative, latent = ["encode", 1], ["encode", 2]
    else:
        edit = _build_node("TextEncodeQwenImageEditPlus", clip=clip, vae=vae, image1=photo, prompt=text)
        prompt["encode"] = edit if request.photo else _build_node("CLIPTextEncode", clip=clip, text=text)
        prompt["encode negative"] = _build_node("ConditioningZeroOut", conditioning=["encode", 0])
        prompt["encode latent"] = _build_node("EmptySD3LatentImage", width=side, height=side, batch_size=1)
        negative, latent = ["encode negative", 0], ["encode latent", 0]
    schedule = {"seed": request.seed, "steps": request.steps, "sampler_name": "euler", "scheduler": "simple"}
    inputs = {"model": model, "positive": ["encode", 0], "negative": negative, "latent_image": latent}
    prompt["sample"] = _build_node("KSampler", cfg=1, denoise=1, **schedule, **inputs)
    prompt["decode"] = _build_node("VAEDecode", samples=["sample", 0], vae=vae)
    return prompt | _build_image_nodes(request)


def build_plumbline_prompt(request: PromptSettings, merge: bool = False, **loader_inputs: str) -> Prompt:
    loader_inputs = request.files | {"variant": request.variant.name, "dtype": "auto"} | loader_inputs
    prompt = {"load": _build_node("PlumblineLoadFiles", **loader_inputs)}
    model = _add_loras(prompt, request, "PlumblineLoadLora", strength=request.lora_strength, merge=merge)
    inputs: dict[str, Any] = {"prompt": request.text, "negative_prompt": "", "batch_size": 1, "output_size": "custom"}
    inputs |= {"output_size.width": request.side, "output_size.height": request.side}
    inputs |= {"images.image1": ["load photo", 0]} if request.photo else {}
    prompt["encode"] = _build_node("PlumblineEncode", model=model, clip=["load", 1], vae=["load", 2], **inputs)
    encoded = {name: ["encode", index] for index, name in enumerate(("positive", "negative", "latent", "model"))}
    schedule = {"seed": request.seed, "steps": request.steps, "true_cfg_scale": 1, "denoise": 1}
    prompt["sample"] = _build_node("PlumblineSampler", schedule="auto", **schedule, **encoded)
    prompt["decode"] = _build_node("PlumblineDecode", samples=["sample", 0], vae=["load", 2], alpha="auto")
    return prompt | _build_image_nodes(request)


def _add_loras(prompt: Prompt, request: PromptSettings, class_type: str, **inputs: object) -> list[object]:
    """Chain a loader for each LoRA, and return the link to the final model."""
    model: list[object] = ["load", 0]
    for name in request.loras:
        prompt[f"load {name}"] = _build_node(class_type, model=model, lora_name=name, **inputs)
        model = [f"load {name}", 0]
    return model


def _build_image_nodes(request: PromptSettings) -> Prompt:
    photo = {"load photo": _build_node("LoadImage", image=request.photo)} if request.photo else {}
    return photo | {"save": _build_node("SaveImage", images=["decode", 0], filename_prefix="timing")}


def _build_node(class_type: str, **inputs: object) -> dict[str, Any]:
    return {"class_type": class_type, "inputs": inputs}
