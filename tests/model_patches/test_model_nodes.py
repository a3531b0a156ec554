"""Each built-in node that takes a MODEL and returns one acts as on the built-in model, warns, or stops with a fix."""

import re

import folder_paths
import pytest
from safetensors.torch import save_file

from comfyui_plumbline.utils.messages import WARNING_PREFIX, capture_messages
from comfyui_plumbline.verify.reference_pipeline import compute_max_error
from environment import ROOT
from harness.builtin_models import QWEN_21, load_model_pair
from harness.direct import create_conditioning, create_latent, run_sampler
from harness.model_nodes import LORA_NAME, apply_node, build_lora, find_model_nodes
from harness.releases import requires_current
from harness.server import FAMILIES, PARITY_TOLERANCE

pytestmark = requires_current("built-in Qwen-Image 2.1")

SIGMAS = (1.0, 0.8, 0.5, 0.2, 0.0)
FIX = re.compile(r"\. (Remove|Use|Set|Connect|Update|Add) ")
COMPILER = "TorchCompileModel"  # its backends take minutes, so test_hooks.py tests its wrapper


def run_node(node_id, model, name):
    """Return the sampled latent, or the exception that stopped the node or the sampler."""
    references = (
        {} if name == "z-image" else {"reference_latents": [create_latent(load_model_pair(name)[0], 4, 4, seed=3)]}
    )
    positive, start = create_conditioning(**references), create_latent(load_model_pair(name)[0], 4, 8)
    try:
        patched = apply_node(node_id, model, name) if node_id else model
        return run_sampler(
            patched, positive, create_conditioning(5, seed=2, **references), cfg=2, sigmas=SIGMAS, start=start
        )
    except Exception as error:
        return error


def classify_node(node_id, name, patched, baseline):
    model, builtin = load_model_pair(name, patched)
    expected = run_node(node_id, builtin, name)
    with capture_messages() as messages:
        actual = run_node(node_id, model, name)
    if isinstance(actual, ValueError | FloatingPointError) and FIX.search(str(actual)):
        return "Stops"
    if isinstance(expected, Exception):
        return "Fails on the built-in model"
    if isinstance(actual, Exception):
        return f"Wrong: {actual!r}"
    if any(message.startswith(WARNING_PREFIX) for message in messages):
        return "Warns"
    if (error := compute_max_error(actual, expected)) > PARITY_TOLERANCE:
        return f"Wrong: off by {error:.1e}"
    return "Works" if compute_max_error(actual, baseline) > PARITY_TOLERANCE else "Same as without it"


def read_documented_outcomes(name):
    """Return the manual's outcome on this family for each node id in its table."""
    table = (ROOT / "docs" / "builtin-nodes.md").read_text(encoding="utf-8")
    rows = [line.split("|")[1:-1] for line in table.splitlines() if line.startswith("| `")]
    return {node_id: row[1 + FAMILIES.index(name)].strip() for row in rows for node_id in re.findall("`(.+?)`", row[0])}


@pytest.mark.parametrize(("name", "patched"), [*((name, False) for name in FAMILIES), (QWEN_21, True)])
def test_every_model_node_matches_builtin_or_reports(name, patched, tmp_path, monkeypatch):
    model = load_model_pair(name, patched)[0]
    save_file(build_lora(model), tmp_path / LORA_NAME)
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "loras", ([str(tmp_path)], {".safetensors"}))
    baseline, node_ids = run_node(None, model, name), [node_id for node_id in find_model_nodes() if node_id != COMPILER]
    outcomes = {node_id: classify_node(node_id, name, patched, baseline) for node_id in node_ids}
    assert len(outcomes) > 100
    assert {node_id: outcome for node_id, outcome in outcomes.items() if outcome.startswith("Wrong")} == {}
    documented = read_documented_outcomes(name)
    assert {node_id: outcomes[node_id] for node_id in documented} == documented
