"""Reading of a safetensors file or a directory of shards. No other weight format is opened."""

from pathlib import Path

from ..comfy_compat.files import read_tensors
from ..utils.checkpoint import Checkpoint, Tensors
from ..utils.json_config import JsonConfig, parse_json_metadata, read_json_config
from .header import DOWNLOAD_AGAIN, parse_header

MAX_METADATA_LENGTH = 2**21  # characters per JSON metadata entry, about 20 times a list of all layers


def read_checkpoint(path: Path) -> Checkpoint:
    return _read_directory(path) if path.is_dir() else _build_checkpoint(path, *_read_file(path, path.name))


def read_header(path: Path) -> Checkpoint:
    """Return a file's metadata and its tensors on the meta device, without reading the weights."""
    return _build_checkpoint(path, *parse_header(path, path.name))


def _build_checkpoint(path: Path, tensors: Tensors, metadata: dict[str, str]) -> Checkpoint:
    config = JsonConfig(parse_json_metadata(metadata, "config", MAX_METADATA_LENGTH), f"the metadata of {path.name}")
    return Checkpoint(path.name, tensors, metadata, config)


def _read_directory(directory: Path) -> Checkpoint:
    name, tensors = f"{directory.parent.name}/{directory.name}", Tensors()
    for shard in _list_shards(directory, name):
        tensors |= _read_file(directory / shard, f"{name}/{shard}")[0]
    return Checkpoint(name, tensors, config=read_json_config(directory / "config.json"))


def _list_shards(directory: Path, name: str) -> list[str]:
    for stem in ("diffusion_pytorch_model", "model"):
        if (index := directory / f"{stem}.safetensors.index.json").exists():
            shards = sorted(set(map(str, read_json_config(index).get("weight_map", {}).values())))
            if not shards or any(Path(shard).name != shard for shard in shards):
                raise ValueError(
                    f"{name}/{index.name} lists no shards, or shards outside its directory. {DOWNLOAD_AGAIN}"
                )
            return shards
        if (directory / f"{stem}.safetensors").exists():
            return [f"{stem}.safetensors"]
    if any(directory.glob("*.bin")):
        raise FileNotFoundError(f"{name} has its weights as pickles, which could run code. Use a safetensors release.")
    raise FileNotFoundError(
        f"{name} has no safetensors weights, or no index of their shards. Download the whole directory."
    )


def _read_file(path: Path, name: str) -> tuple[Tensors, dict[str, str]]:
    parse_header(path, name)  # ComfyUI's reader does little validation
    return read_tensors(path)
