"""The file that a MODEL was loaded from."""

from types import SimpleNamespace

import comfy.sd
import pytest

from comfyui_plumbline.loading.source import get_source_path
from comfyui_plumbline.loading.transformer import load_transformer


def load_diffusion_model(path):
    """A third-party loader that shares the name of a built-in one."""


@pytest.mark.parametrize(
    ("loader", "is_known"),
    [
        (load_transformer, True),
        (comfy.sd.load_diffusion_model, True),
        (comfy.sd.load_checkpoint_guess_config, True),
        (load_diffusion_model, False),
    ],
)
def test_loader_is_matched_by_identity(tmp_path, loader, is_known):
    path = tmp_path / "model.safetensors"
    assert get_source_path(SimpleNamespace(cached_patcher_init=(loader, (str(path),)))) == (path if is_known else None)
