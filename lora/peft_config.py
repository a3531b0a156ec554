"""Read the scale of layers that have no alpha tensor from PEFT's config or the file's metadata."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..utils.checkpoint import Checkpoint
from ..utils.json_config import parse_json_metadata, read_json, read_json_value
from ..utils.messages import log_info, log_warning
from .peft_patterns import MAX_GLOBS, LayerPatterns, UnsupportedPatternError

Ranks = Mapping[str, int | None]  # by layer; None if the rank cannot be inferred from the tensors

_PEFT_STEM, _PEFT_PREFIX, _PEFT_CONFIG = "adapter_model", "base_model.model.", "adapter_config.json"
_METADATA_KEY = "lora_adapter_metadata"  # where diffusers stores the config
_CONFIG_KEYS = frozenset({"peft_type", "r", "alpha", "lora_alpha"})  # any of them marks a JSON file as a config
_BASE_MODIFYING_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")  # values of PEFT's init_lora_weights
_OFT_DEFAULTS = {"coft": False, "use_cayley_neumann": True, "num_cayley_neumann_terms": 5}
_FIX_HINT = "Correct it in a PEFT config in the LoRA's directory, with the LoRA's name and the extension .json."


@dataclass(frozen=True)
class _PeftConfig:
    source: str
    settings: Mapping[str, Any]

    def matches_layers(self, ranks: Ranks) -> bool:
        """Return True if the config is consistent with `ranks`, which another LoRA's config usually is not."""
        config_ranks = {
            _parse_number(rank) for rank in (self.settings.get("r"), *self._get_pattern_dict("rank_pattern").values())
        }
        if _parse_number(self.settings.get("r")) and not set(ranks.values()) <= config_ranks | {None}:
            return False
        targets = self.settings.get("target_modules")
        if not isinstance(targets, list) or not self.source.endswith(".json"):  # metadata survives key renaming
            return True
        last_names = {str(target).rpartition(".")[2] for target in targets}
        return all(layer.rpartition(".")[2] in last_names for layer in ranks)

    def compute_scales(self, ranks: Ranks) -> dict[str, float]:
        self._reject_unsupported_settings()
        if self.settings.get("peft_type") == "OFT":
            return {}
        key = "lora_alpha" if "lora_alpha" in self.settings else "alpha"
        alphas = self._get_layer_values(key, "alpha_pattern", list(ranks))
        config_ranks = self._get_layer_values(
            "r", "rank_pattern", [layer for layer in ranks if key == "alpha" and not ranks[layer]]
        )
        power = 0.5 if str(self.settings.get("use_rslora")).lower() in ("true", "1") else 1
        layer_ranks = {layer: rank or config_ranks.get(layer, 0) for layer, rank in ranks.items()}
        return {layer: alphas[layer] / rank**power for layer, rank in layer_ranks.items() if rank >= 1}

    def _reject_unsupported_settings(self) -> None:
        if str(self.settings.get("init_lora_weights")).lower().startswith(_BASE_MODIFYING_INITS):
            raise ValueError(
                f"According to {self.source}, this LoRA's init_lora_weights also changed the base model. Save it "
                "again with PEFT's path_initial_model_for_weight_conversion, which converts it to a standard LoRA."
            )
        for key, default in _OFT_DEFAULTS.items():
            if self.settings.get(key, default) != default:
                raise ValueError(f"{self.source} sets {key}, and only {default} is supported. Merge it with PEFT.")

    def _get_pattern_dict(self, key: str) -> dict[str, Any]:
        patterns = self.settings.get(key) or {}
        if not isinstance(patterns, dict):
            raise ValueError(f"{key} in {self.source} should map layers to numbers. {_FIX_HINT}")
        return patterns

    def _get_layer_values(self, key: str, pattern_key: str, layers: list[str]) -> dict[str, float]:
        try:
            patterns = LayerPatterns(self._get_pattern_dict(pattern_key) if layers else {})
        except UnsupportedPatternError as error:
            raise ValueError(
                f"{pattern_key} in {self.source} has a key that cannot be read: {str(error)[:80]!r}. Use layer "
                rf"names, or up to {MAX_GLOBS} patterns made with .* \d+ [0-9] or (a|b). {_FIX_HINT}"
            ) from error
        default, numbers = self.settings.get(key), {}
        for layer in layers:
            value = patterns.get_value(layer, default)
            if (number := _parse_number(value)) is None:
                raise ValueError(
                    f"{key if value is default else pattern_key} in {self.source} is not a number. {_FIX_HINT}"
                )
            numbers[layer] = number
        return numbers


def read_config_scales(path: Path, checkpoint: Checkpoint, ranks: Ranks, component: str) -> dict[str, float]:
    """Return alpha / rank of each layer whose alpha is configured. `component` is "transformer" or "text_encoder"."""
    if not ranks:
        return {}
    from_peft = path.stem.startswith(_PEFT_STEM) or any(layer.startswith(_PEFT_PREFIX) for layer in ranks)
    fallback_reason = None
    if _METADATA_KEY in checkpoint.metadata and not parse_json_metadata(checkpoint.metadata, _METADATA_KEY):
        fallback_reason = f"the {_METADATA_KEY} of {path.name} cannot be read"
    elif from_peft:
        fallback_reason = f"PEFT stores alpha in {_PEFT_CONFIG}, and no config next to {path.name} specifies it"
    for config in _iter_configs(path, checkpoint, component, from_peft):
        if not _specifies_alpha(config.settings):
            if config.source == _get_sidecar_path(path).name:
                fallback_reason = f"{config.source} has no lora_alpha"
            continue
        if config.matches_layers(ranks):
            log_info(f"alpha is read from {config.source}")
            return config.compute_scales(ranks)
        fallback_reason = f"{config.source} is for other ranks or layers than {path.name} has"
    if fallback_reason:
        log_warning(
            f"alpha = rank is assumed, since {fallback_reason}. If it was trained with another alpha, multiply the "
            f"strength by alpha / rank, or save its config in the same directory as {_get_sidecar_path(path).name}."
        )
    return {}


def get_config_paths(path: Path) -> tuple[Path, Path]:
    """Return the possible PEFT configs of the LoRA at `path`: the one named after it, and that of its directory."""
    return _get_sidecar_path(path), path.with_name(_PEFT_CONFIG)


def _get_sidecar_path(path: Path) -> Path:
    """Return the config named after `path`. Browser downloads pair "adapter_model (1)" with "adapter_config (1)"."""
    return path.with_name(path.stem.replace(_PEFT_STEM, "adapter_config") + ".json")


def _iter_configs(path: Path, checkpoint: Checkpoint, component: str, from_peft: bool) -> Iterator[_PeftConfig]:
    sidecar, shared = get_config_paths(path)
    content = read_json_value(sidecar) if sidecar.is_file() else None
    # LoRA managers store their notes under the same name.
    if has_sidecar := isinstance(content, dict) and not _CONFIG_KEYS.isdisjoint(content):
        yield _PeftConfig(sidecar.name, content)
    embedded = parse_json_metadata(checkpoint.metadata, _METADATA_KEY) or checkpoint.metadata
    yield _PeftConfig(f"the metadata of {path.name}", {k.removeprefix(f"{component}."): v for k, v in embedded.items()})
    if from_peft and not has_sidecar and shared.is_file():  # it may belong to another LoRA in the directory
        yield _PeftConfig(shared.name, read_json(shared))
    # Converters from kohya's names to PEFT's fold alpha into the weights, yet keep kohya's metadata.
    alpha, rank = (_parse_number(checkpoint.metadata.get(key)) for key in ("ss_network_alpha", "ss_network_dim"))
    if alpha and any(".lora_down." in key for key in checkpoint.tensors):
        yield _PeftConfig(f"the metadata of {path.name}", {"lora_alpha": alpha, "r": rank})


def _specifies_alpha(settings: Mapping[str, Any]) -> bool:
    return "lora_alpha" in settings or settings.get("peft_type") in ("LOKR", "LOHA", "OFT")


def _parse_number(value: Any) -> float | None:
    """Return `value` as a finite float, or None. Strings are parsed, since all metadata values are strings."""
    try:
        return float(value) if math.isfinite(float(value)) and not isinstance(value, bool) else None
    except (TypeError, ValueError, OverflowError):
        return None
