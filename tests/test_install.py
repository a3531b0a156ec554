"""Each way of installing the pack, outside the checkout, into an environment that has only what ComfyUI needs.

A clone is what every other test runs. The registry's archive and the wheel each run here.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from zipfile import ZipFile

import pytest
import tomllib

import comfyui_plumbline
from comfy_server import PromptError, Server, install_pack
from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.verify.reference_pipeline import ImageJob
from environment import COMFYUI, ROOT
from harness import files, oldest
from harness.server import PARITY_TOLERANCE, ServerHarness, compute_image_error, create_image

NOT_COMFYUIS = ("diffusers", "accelerate", "peft", "plumbline")
JOB = ImageJob(negative_prompt="blur", cfg=3)


def run_command(*command, **options):
    process = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    assert process.returncode == 0, process.stdout
    return process.stdout


def read_requirements(pack):
    return [line for line in (pack / "requirements.txt").read_text().splitlines() if not line.startswith("#")]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed."""
    base = tmp_path_factory.mktemp("source")
    install_pack(base)
    directory = base / "custom_nodes" / "comfyui-plumbline"
    for name in (".comfyignore", ".gitignore"):
        shutil.copy(ROOT / name, directory)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "All"],
    ):
        run_command("git", *command, cwd=directory)
    return directory


class UserEnvironment:
    """A ComfyUI user's machine. Its packages are links to ours, since torch is gigabytes."""

    def __init__(self, directory, server, old=()):
        """`old` names the packages that it has in their oldest versions."""
        venv.create(directory / "env")
        self.base, self.python = directory, directory / "env" / "bin" / "python"
        self.packages = next((directory / "env").glob("lib/*/site-packages"))
        for package in Path(sysconfig.get_path("purelib")).iterdir():
            if not any(name in package.name for name in (*NOT_COMFYUIS, *old)):
                (self.packages / package.name).symlink_to(package)
        for package in (path for name in old for path in oldest.install_libraries().glob(f"{name}*")):
            (self.packages / package.name).symlink_to(package)
        (directory / "models").symlink_to(server.get_pipeline_directory("qwen-image").parents[1])
        self.custom_nodes = directory / "custom_nodes"
        self.custom_nodes.mkdir()

    def plan_install(self, *requirement):
        """Return what pip would install, and assert that it replaces no installed package."""
        plan = run_command(self.python, "-m", "pip", "install", "--dry-run", *requirement).partition("Would install ")[
            2
        ]
        present = {path.name.lower().partition("-")[0] for path in self.packages.iterdir()}
        assert not {name.rpartition("-")[0].replace("-", "_").lower() for name in plan.split()} & present
        return plan.split()

    def create_server(self):
        shutil.copytree(Path(__file__).parent / "probes", self.custom_nodes / "probes")
        return Server(self.base, ["--cpu"], self.python)


@pytest.fixture(scope="module")
def archive(repository, tmp_path_factory):
    """The archive that would be published to the registry."""
    home = tmp_path_factory.mktemp("registry")
    command = [Path(sys.executable).with_name("comfy"), "--skip-prompt", "node"]
    options = {"cwd": repository, "env": os.environ | {"DO_NOT_TRACK": "1", "HOME": str(home)}}
    assert "All validation checks passed" in run_command(*command, "validate", **options)
    run_command(*command, "pack", **options)
    return shutil.move(repository / "node.zip", home)


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """As pip builds it from a Git URL."""
    directory = tmp_path_factory.mktemp("dist")
    run_command(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", directory, f"git+{repository.as_uri()}")
    return next(directory.glob("*.whl"))


def test_archive_and_wheel_contain_exactly_the_runtime_files(repository, archive, wheel):
    tracked = run_command("git", "ls-files", "-z", cwd=repository).split("\0")
    runs = {name for name in tracked if re.match(r"(?!scripts/|benchmarks/).*\.py$|web/|workflows/", name)}
    in_archive = set(ZipFile(archive).namelist())
    in_wheel = {name.removeprefix("comfyui_plumbline/") for name in ZipFile(wheel).namelist()}
    assert "verify/checks.py" in runs and not runs - in_archive and not runs - in_wheel
    assert not [name for name in in_archive | in_wheel if name.startswith(("scripts/", "benchmarks/"))]


def check_workers_and_web_files(client, server):
    def add_two_workers(graph, model):
        return graph.PlumblineParallel(model=model, devices="cpu,cpu", split="cfg")

    image = ServerHarness(client).run_job("qwen-image", JOB, patch=add_two_workers).image
    assert compute_image_error(image, server.get_reference_image("qwen-image", JOB)) <= PARITY_TOLERANCE
    (templates,) = client.request("/workflow_templates").values()
    assert len(templates) == len(list((ROOT / "workflows").glob("*.json")))
    assert any(script.endswith("/messages.js") for script in client.request("/extensions"))


def test_wheel_without_diffusers_loads_and_names_install_command(server, wheel, tmp_path):
    home = UserEnvironment(tmp_path, server)
    assert any(name.startswith("diffusers") for name in home.plan_install(wheel))
    run_command(home.python, "-m", "pip", "install", "--no-deps", wheel)
    (home.custom_nodes / "plumbline").symlink_to(home.packages / "comfyui_plumbline")
    with home.create_server() as client:
        with pytest.raises(PromptError, match=r'Run this.*env/bin/python" -m pip install -r') as refusal:
            ServerHarness(client).run_job("qwen-image", JOB)
        run_command(*shlex.split(str(refusal.value).partition("restart ComfyUI: ")[2]), "--no-compile")
        check_workers_and_web_files(client, server)


def run_template(server, template, parts, job):
    """Run the template's prompt on a tiny model's files, at the size of `job`."""
    graph = server.create_graph()
    graph.prompt = json.loads((ROOT / "workflows" / "api" / f"{template}.json").read_text("utf-8"))
    size = {"output_size": "custom", "output_size.width": job.size.width, "output_size.height": job.size.height}
    changes = {
        "PlumblineLoadFiles": parts | {"dtype": "fp32"},
        "PlumblineEncode": size | {"prompt": job.prompt},
        "PlumblineSampler": {"seed": job.seed, "steps": job.steps, "true_cfg_scale": job.cfg},
        "PlumblineLoadPhoto": {"image": server.upload_image(job.references[0])} if job.references else {},
    }
    for node in graph.prompt.values():
        node["inputs"] |= changes.get(node["class_type"], {})
    (saved,) = (node for node in graph.prompt.values() if node["class_type"] in ("SaveImage", "PlumblineSavePhoto"))
    graph.prompt["capture"] = {"class_type": "Capture", "inputs": {"value": saved["inputs"]["images"]}}
    return files.load_file(server.client.run(graph.prompt)["capture"]["file"][0])["tensor"]


def test_archive_runs_on_oldest_dependencies_without_upgrades(server, archive, tmp_path):
    home = UserEnvironment(tmp_path, server, old=oldest.VERSIONS)
    shutil.unpack_archive(archive, pack := home.custom_nodes / "My nodes v1.2")
    for line in read_requirements(pack):  # as ComfyUI-Manager does
        assert home.plan_install(line) == []
    prompt = "\n一只红色的狐狸 🦊 e\u0301, it's 12 <b>"
    edit = ImageJob(prompt, size=Size(288, 256), references=[create_image(270, 240)], steps=2)
    with home.create_server() as client:
        old = ServerHarness(client)
        for template, name, job in (
            ("Text to image (Z-Image-Turbo)", "z-image-turbo", ImageJob(prompt)),
            ("Edit (Edit-2511)", "qwen-image-edit-2511", edit),
            ("Edit (Qwen-Image 2.1)", "qwen-image-2.1", edit),
        ):
            image = run_template(old, template, files.save_single_files(server, name), job)
            assert compute_image_error(image, server.get_reference_image(name, job)) <= PARITY_TOLERANCE
        check_workers_and_web_files(client, server)
        graph = old.create_graph()
        graph.PlumblineVerify()
        with pytest.raises(PromptError, match=r'Verify needs.*env/bin/python" -m pip install "transformers>=5'):
            client.run(graph.prompt)


def test_pip_resolves_diffusers_for_transformers_4(server, tmp_path):
    home = UserEnvironment(tmp_path, server, old=oldest.VERSIONS.keys() - {"diffusers"})
    assert any(name.startswith("diffusers") for name in home.plan_install("-r", ROOT / "requirements.txt"))


def test_startup_imports_no_heavy_dependency():
    script = f"""
import sys
sys.path.insert(0, {str(COMFYUI)!r})
from comfyui_plumbline.comfy_compat.startup import initialize_comfyui
initialize_comfyui(cpu=True)
import utils.install_util, nodes, server
before = set(sys.modules)
import comfyui_plumbline.nodes
print(*{{name.partition('.')[0] for name in sys.modules.keys() - before}})
"""
    assert not set(run_command(sys.executable, "-c", script, cwd="/").split()) & {
        "diffusers",
        "transformers",
        "huggingface_hub",
    }


def test_requirements_and_versions_are_consistent():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project, oldest_comfyui = settings["project"], settings["tool"]["comfy"]["requires-comfyui"]
    assert project["dependencies"] == read_requirements(ROOT)
    assert project["version"] == comfyui_plumbline.__version__
    assert f"[v{oldest_comfyui.removeprefix('>=')}, master]" in (ROOT / ".github/workflows/test.yml").read_text()


def test_quick_selection_names_existing_tests():
    for line in (ROOT / "tests" / "quick.txt").read_text().splitlines():
        file, _, test = line.partition("::")
        assert f"def {test.partition('[')[0]}" in (ROOT / "tests" / file).read_text("utf-8"), line
