"""Static inspection of the names that a built-in model's source reads in the installed ComfyUI."""

import ast
from functools import cache
from pathlib import Path

import comfy.model_base


@cache
def parse_builtin_model(module_name: str) -> ast.Module:
    """Return the syntax tree of `comfy.ldm.<module_name>.model`, which is empty if this release lacks the model."""
    path = Path(comfy.model_base.__file__).parent / "ldm" / module_name / "model.py"
    return ast.parse(path.read_bytes() if path.exists() else b"")


@cache
def get_readable_names(module_name: str) -> frozenset[str]:
    """Return the model's string literals and parameter names, a superset of the options and arguments that it reads."""
    nodes = list(ast.walk(parse_builtin_model(module_name)))
    literals = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    return frozenset(literals | {node.arg for node in nodes if isinstance(node, ast.arg)})


@cache
def get_attribute_names(module_name: str) -> frozenset[str]:
    """Return the names of all attributes that the model's source accesses, on any object."""
    return frozenset(
        node.attr for node in ast.walk(parse_builtin_model(module_name)) if isinstance(node, ast.Attribute)
    )
