"""Build and run graphs on a test server with tiny models, and compute the reference images to compare with."""

import hashlib
import json
import os
import shutil
import uuid
from functools import cache, cached_property
from types import SimpleNamespace

import pytest
import torch

from comfy_server import PromptError
from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.models import VARIANTS
from comfyui_plumbline.models.common.text_encoders import TOKENIZER_DIRECTORY
from comfyui_plumbline.verify.reference_pipeline import (
    ImageJob,
    compute_relative_error,
    generate_random_image,
    generate_reference_image,
    load_reference_pipeline,
)
from comfyui_plumbline.verify.tiny_models import save_tiny_pipeline

from .graph import GraphBuilder

PARITY_TOLERANCE = 1e-4
FAMILIES = ["qwen-image", "qwen-image-2.1", "z-image"]
WIDE = "-wide"  # six heads, so that the width is a multiple of int8_convrot's group size, 256
THIN = "-thin"  # one head, for megapixel references


@cache
def create_image(width, height, seed=0, mode="RGB"):
    return generate_random_image(Size(width, height), seed, mode)


class ServerHarness:
    def __init__(self, client):
        self.client, self.models_directory, self._images = client, client.base / "models", {}

    @cached_property
    def schemas(self):
        return self.client.request("/object_info")

    def create_graph(self):
        return GraphBuilder(self.client, self.schemas)

    def get_pipeline_directory(self, name):
        """Return the directory of the tiny pipeline `name`, creating it on first use."""
        path = self.models_directory / "diffusers" / name
        variant = VARIANTS.get(name.removesuffix(WIDE).removesuffix(THIN))
        if variant and not path.exists():
            save_tiny_pipeline(variant, path, TOKENIZER_DIRECTORY, heads={WIDE: 6, THIN: 1}.get(name[-5:], 3))
        return path

    def create_symlinked_copy(self, path):
        """Copy the tiny Qwen-Image pipeline as symlinks to `path`, relative to the models directory."""
        return shutil.copytree(
            self.get_pipeline_directory("qwen-image"), self.models_directory / path, copy_function=os.symlink
        )

    @cache  # noqa: B019
    def load_reference_pipeline(self, name, dtype=torch.float32):
        return load_reference_pipeline(self.get_pipeline_directory(name), dtype)

    def get_reference_image(self, name, job, dtype=torch.float32, **extra):
        key = repr((name, job, dtype, extra))
        if key not in self._images:
            self._images[key] = generate_reference_image(self.load_reference_pipeline(name, dtype), job, **extra)
        return self._images[key]

    def add_loader(self, graph, name, dtype="fp32", **inputs):
        self.get_pipeline_directory(name)
        return graph.PlumblineLoadPipeline(pipeline=name, dtype=dtype, **inputs)

    def upload_image(self, image):
        name = hashlib.sha1(repr(image.size).encode() + image.tobytes()).hexdigest() + ".png"
        if not (path := self.client.base / "input" / name).exists():
            image.save(path, compress_level=1)
        return name

    def add_image(self, graph, image):
        loaded = graph.LoadImage(image=self.upload_image(image))
        return graph.JoinImageWithAlpha(image=loaded, alpha=loaded[1]) if image.mode == "RGBA" else loaded

    def add_mask(self, graph, image):
        return graph.ImageToMask(image=self.add_image(graph, image.convert("RGB")), channel="red")

    def add_encode(self, graph, components, job, **inputs):
        model, clip, vae = components
        defaults = {"prompt": job.prompt, "negative_prompt": job.negative_prompt, "batch_size": job.batch_size}
        if "output_size" not in inputs:
            defaults |= {"output_size": "custom", "output_size.width": job.size[0], "output_size.height": job.size[1]}
        defaults |= {
            f"images.image{i}": self.add_image(graph, image) for i, image in enumerate(job.references, start=1)
        }
        if job.reference_area == 1024**2:
            defaults["reference_size"] = "official"
        return graph.PlumblineEncode(model=model, clip=clip, vae=vae, **defaults | inputs)

    def add_sampler(self, graph, model, encoded, job, **inputs):
        positive, negative, latent, *_ = encoded
        defaults = {"positive": positive, "negative": negative, "latent": latent, "seed": job.seed, "steps": job.steps}
        return graph.PlumblineSampler(model=model, **defaults | {"true_cfg_scale": job.cfg} | inputs)

    def add_builtin_sampler(self, graph, model, encoded, job, true_cfg=True, **inputs):
        """Add a SamplerCustom node with Plumbline's sigmas and, if `true_cfg`, its CFG rule."""
        positive, negative, latent, *_ = encoded
        latent = inputs.pop("latent", latent)
        defaults = {
            "model": graph.PlumblineTrueCFG(model=model) if true_cfg else model,
            "sampler": graph.KSamplerSelect(sampler_name="euler"),
            "sigmas": graph.PlumblineScheduler(model=model, latent=latent, steps=job.steps),
            "positive": positive,
            "negative": negative,
        }
        return graph.SamplerCustom(latent_image=latent, noise_seed=job.seed, cfg=job.cfg, **defaults | inputs)

    def build_graph(self, source, job, dtype="fp32", patch=None, encode=None, sampler=None, builtin_sampler=False):
        """Build a Load, Encode, Sampler, Decode graph, and return it with its image and latent outputs.

        `source` is a pipeline name or a function that adds a loader. `patch` adds nodes that modify the model.
        """
        graph = self.create_graph()
        model, clip, vae = self.add_loader(graph, source, dtype) if isinstance(source, str) else source(graph)
        model = patch(graph, model) if patch else model
        encoded = self.add_encode(graph, (model, clip, vae), job, **_resolve_inputs(encode, graph))
        latent = (self.add_builtin_sampler if builtin_sampler else self.add_sampler)(
            graph, model, encoded, job, **_resolve_inputs(sampler, graph)
        )
        return graph, graph.PlumblineDecode(samples=latent, vae=vae, alpha="keep"), latent

    def run_job(self, *args, **kwargs):
        graph, decoded, latent = self.build_graph(*args, **kwargs)
        image, latent = graph.run_and_capture(decoded, latent)
        return SimpleNamespace(image=image, latent=latent["samples"], get_messages=graph.get_messages)

    def measure_error(self, name, job, **kwargs):
        return compute_image_error(self.run_job(name, job, **kwargs).image, self.get_reference_image(name, job))

    def create_spy(self):
        return ForwardSpy(self)

    def run_probe(self, probe, **arguments):
        graph = self.create_graph()
        node = graph.Probe(name=probe, arguments=json.dumps(arguments))
        return self.client.run(graph.prompt)[node.id]["result"][0]

    def assert_rejected(self, message, *args, **kwargs):
        """Assert that the job fails with an error matching `message`, and that the next prompt still runs."""
        with pytest.raises(PromptError, match=message):
            self.run_job(*args, **kwargs)
        assert self.run_job("qwen-image", ImageJob(steps=1, seed=uuid.uuid4().int % 2**32)).image.isfinite().all()


class ForwardSpy:
    """A `patch` that records each forward pass of the transformer."""

    def __init__(self, server):
        self.server, self.name = server, uuid.uuid4().hex

    def __call__(self, graph, model):
        return graph.Spy(model=model, name=self.name)

    @property
    def calls(self):
        return self.server.run_probe("get_recorded_calls", name=self.name)


def compute_image_error(image, expected):
    return compute_relative_error(image[..., : expected.shape[-1]], expected)


def _resolve_inputs(inputs, graph):
    return inputs(graph) if callable(inputs) else inputs or {}
