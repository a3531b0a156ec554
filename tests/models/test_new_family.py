"""Adding a model family takes one subpackage and one line in the registry."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch.nn.functional as F
from comfy.latent_formats import Flux
from safetensors.torch import load_file

import environment
from comfy_server import install_pack
from comfyui_plumbline.verify.reference_pipeline import compute_max_error
from harness import files
from harness.direct import create_noise

TESTS_DIRECTORY = Path(__file__).parents[1]
SHAPES = {"toy_text": (256, 256), "img_in": (256, 16), "transformer_blocks.0.qkv": (768, 256), "out": (16, 256)}
WEIGHTS = {name: create_noise(*shape, seed=i) / shape[1] ** 0.5 for i, (name, shape) in enumerate(SHAPES.items())}


def compute_expected_latent(text):
    toy_text, img_in, qkv, out = WEIGHTS.values()
    tokens = create_noise(1, 16, 5, 7).flatten(2)[0].T
    for sigma in (1.0, 0.5):
        x = F.pad(text[0] @ toy_text.T, (0, 0, 0, 35)) + F.pad(sigma * tokens @ img_in.T, (0, 0, text.shape[1], 0))
        q, k, v = (x @ qkv.T).unflatten(1, (3, 2, 128)).permute(1, 2, 0, 3)
        x = x + F.scaled_dot_product_attention(q, k, v).transpose(0, 1).flatten(1)
        tokens = tokens - 0.5 * x[-35:] @ out.T
    return Flux().process_out(tokens.T.reshape(1, 16, 5, 7))


def test_toy_family_loads_and_samples_on_one_and_two_workers(server, tmp_path):
    install_pack(tmp_path)
    pack = (tmp_path / "custom_nodes" / "comfyui-plumbline").rename(tmp_path / "comfyui_plumbline")
    shutil.copytree(TESTS_DIRECTORY / "toy", pack / "models" / "toy")
    registry = pack / "models" / "__init__.py"
    line = '    __import__("toy", globals(), level=1).Toy(),'
    registry.write_text(registry.read_text().replace("\n]\n", f"\n{line}\n]\n"))
    file = files.save_tensors(
        {f"{name}.weight": weight for name, weight in WEIGHTS.items()}, tmp_path / "toy.safetensors"
    )
    job = [
        sys.executable,
        TESTS_DIRECTORY / "harness" / "toy_job.py",
        file,
        server.get_pipeline_directory("z-image"),
        "result.safetensors",
    ]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [tmp_path, environment.COMFYUI])), "PYTHONSAFEPATH": "1"}
    subprocess.run(job, cwd=tmp_path, env=env, check=True)
    result = load_file(tmp_path / "result.safetensors")
    assert compute_max_error(result["one"], compute_expected_latent(result["text"])) <= 1e-5
    assert compute_max_error(result["two"], result["one"]) <= 1e-5
