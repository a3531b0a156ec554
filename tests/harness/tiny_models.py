"""Tiny pipeline directories, shared between test files since each takes seconds to create. Do not modify them."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

from comfyui_plumbline.models import VARIANTS
from comfyui_plumbline.models.common.text_encoders import TOKENIZER_DIRECTORY
from comfyui_plumbline.verify.tiny_models import save_tiny_pipeline


@cache
def get_tiny_pipeline(name, heads, depth):
    root = tempfile.mkdtemp(prefix="tiny-pipeline-")
    atexit.register(shutil.rmtree, root, ignore_errors=True)  # Windows cannot delete a file that a model still maps
    return save_tiny_pipeline(VARIANTS[name], Path(root, name), TOKENIZER_DIRECTORY, heads, depth)
