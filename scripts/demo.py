"""Run a shipped workflow in a real ComfyUI, save its PNG, and compare that with the official pipeline's image."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import environment

environment.enter_environment()

import numpy as np
import torch
from PIL import Image

from comfy_server import Json, PromptError, Server, install_pack
from comfyui_plumbline.comfy_compat.startup import initialize_comfyui

initialize_comfyui()

from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.loading.download import download_pipeline
from comfyui_plumbline.loading.pipeline import DOWNLOADS, MODEL_INDEX_FILE, read_sampling_config
from comfyui_plumbline.models import VARIANTS
from comfyui_plumbline.models.common.text_encoders import TOKENIZER_DIRECTORY
from comfyui_plumbline.models.qwen_image.variants import FAMILY as QWEN
from comfyui_plumbline.verify.reference_pipeline import (
    ImageJob,
    compute_relative_error,
    generate_reference_image,
    load_reference_pipeline,
)
from comfyui_plumbline.verify.tiny_models import save_tiny_pipeline

OUTPUT = environment.ROOT / "output"
WORKFLOW = environment.ROOT / "workflows" / "api" / "Text to image (Z-Image-Turbo).json"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "pipeline", nargs="?", help="a diffusers directory or an official Hub id; the default is a tiny model"
    )
    parser.add_argument("--prompt", default="A brass plumb bob hangs on a linen cord in a stonemason's workshop.")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    OUTPUT.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        base_directory, is_real = Path(scratch), options.pipeline is not None
        pipeline_directory = (
            _resolve_pipeline(options.pipeline)
            if is_real
            else save_tiny_pipeline(VARIANTS["z-image-turbo"], base_directory / "mini" / "z", TOKENIZER_DIRECTORY)
        )
        sampling_config = read_sampling_config(pipeline_directory)
        variant, schedule = sampling_config.variant, sampling_config.official
        if variant.family is QWEN and variant.max_references:
            raise ValueError(f"{variant.name} needs an image to edit. Give the demo a text-to-image pipeline.")
        side, dtype = (variant.default_side, "bf16") if is_real else (256, "fp32")
        job = ImageJob(options.prompt, size=Size(side, side), steps=schedule.steps, cfg=schedule.cfg, seed=options.seed)
        print(f"Sampling {variant.name} at {job.size}, in {dtype}.", flush=True)
        image_path = _run_prompt(base_directory, pipeline_directory, _build_prompt(pipeline_directory.name, dtype, job))
        print(
            f"Saved {image_path}"
            + ("" if is_real else "\nThe tiny model's weights are random, so its image is noise."),
            flush=True,
        )
        _compare_with_reference(image_path, pipeline_directory, job, torch.bfloat16 if is_real else torch.float32)


def _resolve_pipeline(name: str) -> Path:
    if name in DOWNLOADS.values():
        pipeline_directory = OUTPUT / "pipelines" / name
        return (
            pipeline_directory
            if (pipeline_directory / MODEL_INDEX_FILE).exists()
            else download_pipeline(name, pipeline_directory)
        )
    if not Path(name, MODEL_INDEX_FILE).exists():
        raise ValueError(f"{name} is neither a pipeline directory nor one of: {', '.join(DOWNLOADS.values())}.")
    return Path(name).resolve()


def _build_prompt(pipeline: str, dtype: str, job: ImageJob) -> Json:
    """Return the shipped workflow, loading `pipeline` instead of its single files."""
    prompt = json.loads(WORKFLOW.read_bytes())
    nodes = {node["class_type"]: node for node in prompt.values()}
    nodes["PlumblineLoadFiles"].update(
        class_type="PlumblineLoadPipeline", inputs={"pipeline": pipeline, "dtype": dtype}
    )
    size = {"output_size": "custom", "output_size.width": job.size.width, "output_size.height": job.size.height}
    nodes["PlumblineEncode"]["inputs"].update(size, prompt=job.prompt)
    nodes["PlumblineSampler"]["inputs"].update(seed=job.seed)
    return prompt


def _run_prompt(base_directory: Path, pipeline_directory: Path, prompt: Json) -> Path:
    install_pack(base_directory)
    (base_directory / "paths.yaml").write_text(json.dumps({"demo": {"diffusers": str(pipeline_directory.parent)}}))
    flags = [
        "--extra-model-paths-config",
        str(base_directory / "paths.yaml"),
        *([] if torch.cuda.is_available() else ["--cpu"]),
    ]
    with Server(base_directory, flags) as server:
        (name,) = (image["filename"] for output in server.run(prompt).values() for image in output.get("images", []))
    number = 1 + max((int(path.stem[5:]) for path in OUTPUT.glob("demo-[0-9][0-9][0-9].png")), default=0)
    return Path(shutil.move(base_directory / "output" / name, OUTPUT / f"demo-{number:03}.png"))


def _compare_with_reference(image_path: Path, pipeline_directory: Path, job: ImageJob, dtype: torch.dtype) -> None:
    pipeline = load_reference_pipeline(pipeline_directory, dtype)
    if torch.cuda.is_available():
        torch.backends.cudnn.allow_tf32 = False
        pipeline.enable_sequential_cpu_offload()
    actual = torch.from_numpy(np.array(Image.open(image_path))).float()
    expected = (
        generate_reference_image(pipeline, job)[0, ..., : actual.shape[-1]].mul(255).floor()
    )  # as Save Image rounds
    error = compute_relative_error(actual, expected)
    print(f"Relative L2 error against the official pipeline, both in 8 bits: {error:.1e}")
    print(f"Largest difference: {(actual - expected).abs().max():.0f} of 255")


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError, PromptError) as error:
        raise SystemExit(str(error)) from error
