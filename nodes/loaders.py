"""The loader nodes and Patch Model."""

import folder_paths
from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..loading.files import load_checkpoint, load_files
from ..loading.model_files import get_model_path, list_candidate_files
from ..loading.patch_model import get_upstream_file_signatures, patch_model
from ..loading.pipeline import (
    DOWNLOADS,
    find_pipeline,
    get_pipeline_file_signatures,
    list_local_pipelines,
    load_pipeline,
)
from ..loading.precision import DTYPES, TEXT_DTYPES
from ..models import VARIANTS
from ..utils.files import FileSignature, get_file_signature
from .base import build_schema, run_with_messages

_DTYPE = io.Combo.Input(
    "dtype", list(DTYPES), tooltip="The compute dtype. auto is bf16, as official, on any GPU that supports it."
)
_TEXT_DTYPE = io.Combo.Input(
    "text_dtype",
    list(TEXT_DTYPES),
    optional=True,
    advanced=True,
    tooltip="The text encoder's compute dtype. auto is bf16 when the model is, as official, and fp32 otherwise.",
)


def _build_variant_input(advanced: bool = False) -> io.Combo.Input:
    tooltip = "Which released model this is. auto detects it from the weights, metadata and name, and shows its choice."
    return io.Combo.Input("variant", ["auto", *VARIANTS], optional=advanced, advanced=advanced or None, tooltip=tooltip)


def build_file_input(name: str, model_directory: str, description: str) -> io.Combo.Input:
    return io.Combo.Input(
        name, folder_paths.get_filename_list(model_directory), tooltip=f"{description}, from models/{model_directory}."
    )


def _get_file_signatures(**names: str | None) -> list[FileSignature]:
    """Return the signatures of the files named per model directory, so that replacing one reruns the node."""
    return [
        get_file_signature(path)
        for model_directory, name in names.items()
        for path in list_candidate_files(model_directory, name)
    ]


def _build_outputs() -> list[io.Output]:
    return [
        io.Model.Output(tooltip="The transformer, with the precision-safe patches."),
        io.Clip.Output(tooltip="The text encoder. Built-in encode nodes get the official embedding from it too."),
        io.Vae.Output(tooltip="The autoencoder."),
    ]


class LoadPipelineNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = "A directory in models/diffusers. An entry marked (download) is fetched once, from Hugging Face."
        return build_schema(
            "PlumblineLoadPipeline",
            "Load Pipeline (Plumbline)",
            "Loads an official diffusers directory of Qwen-Image, Qwen-Image-Edit, Qwen-Image 2.1 or Z-Image.",
            ["qwen diffusers loader", "z-image diffusers loader", "download qwen image"],
            inputs=[
                io.Combo.Input("pipeline", [*list_local_pipelines(), *DOWNLOADS], tooltip=tooltip),
                _DTYPE,
                _build_variant_input(advanced=True),
                _TEXT_DTYPE,
            ],
            outputs=_build_outputs(),
        )

    @classmethod
    def fingerprint_inputs(cls, pipeline: str | None = None, **_: object) -> list[FileSignature]:
        return get_pipeline_file_signatures(pipeline)

    @classmethod
    def execute(cls, pipeline: str, dtype: str, variant: str = "auto", text_dtype: str = "auto") -> io.NodeOutput:
        return run_with_messages(lambda: load_pipeline(find_pipeline(pipeline), dtype, variant, text_dtype))


class LoadFilesNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            "PlumblineLoadFiles",
            "Load Files (Plumbline)",
            "Loads the single files of ComfyUI's own Qwen-Image and Z-Image templates, quantized or not.",
            ["qwen loader", "z-image loader", "load diffusion model", "fp8", "int8", "nvfp4"],
            inputs=[
                build_file_input("model_name", "diffusion_models", "The transformer"),
                build_file_input("clip_name", "text_encoders", "Its text encoder"),
                build_file_input("vae_name", "vae", "Its VAE"),
                _build_variant_input(),
                _DTYPE,
                _TEXT_DTYPE,
            ],
            outputs=_build_outputs(),
        )

    @classmethod
    def fingerprint_inputs(
        cls, model_name: str | None = None, clip_name: str | None = None, vae_name: str | None = None, **_: object
    ) -> list[FileSignature]:
        return _get_file_signatures(diffusion_models=model_name, text_encoders=clip_name, vae=vae_name)

    @classmethod
    def execute(
        cls, model_name: str, clip_name: str, vae_name: str, variant: str, dtype: str, text_dtype: str = "auto"
    ) -> io.NodeOutput:
        paths = (
            get_model_path("diffusion_models", model_name),
            get_model_path("text_encoders", clip_name),
            get_model_path("vae", vae_name),
        )
        return run_with_messages(lambda: load_files(*paths, variant, dtype, text_dtype))


class LoadCheckpointNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            "PlumblineLoadCheckpoint",
            "Load Checkpoint (Plumbline)",
            "Loads an all-in-one file of Qwen-Image or Z-Image, which holds the model, its text encoder and its VAE.",
            ["qwen aio", "z-image aio", "all in one", "rapid aio", "checkpoint loader"],
            inputs=[
                build_file_input("ckpt_name", "checkpoints", "The all-in-one file"),
                _build_variant_input(),
                _DTYPE,
                _TEXT_DTYPE,
            ],
            outputs=_build_outputs(),
        )

    @classmethod
    def fingerprint_inputs(cls, ckpt_name: str | None = None, **_: object) -> list[FileSignature]:
        return _get_file_signatures(checkpoints=ckpt_name)

    @classmethod
    def execute(cls, ckpt_name: str, variant: str, dtype: str, text_dtype: str = "auto") -> io.NodeOutput:
        return run_with_messages(
            lambda: load_checkpoint(get_model_path("checkpoints", ckpt_name), variant, dtype, text_dtype)
        )


class PatchModelNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            "PlumblinePatchModel",
            "Patch Model (Plumbline)",
            "Gives a model from the built-in or GGUF loader the same patches as Plumbline's loaders.",
            ["qwen gguf", "z-image gguf", "fix qwen rope", "precision patch"],
            inputs=[
                io.Model.Input(
                    "model", tooltip="Qwen-Image, Qwen-Image-Edit, Qwen-Image 2.1 or Z-Image, from any loader."
                ),
                _build_variant_input(),
            ],
            outputs=[io.Model.Output(tooltip="The patched model. The input model is unchanged.")],
        )

    @classmethod
    def fingerprint_inputs(cls, **_: object) -> list[FileSignature]:
        return get_upstream_file_signatures()

    @classmethod
    def execute(cls, model: ModelPatcher, variant: str) -> io.NodeOutput:
        return run_with_messages(lambda: patch_model(model, variant))
