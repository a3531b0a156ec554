"""Detection of transformer options that force single-device sampling."""

from collections.abc import Iterator

from ..comfy_compat.types import Options
from ..model_patches.contract import SUPPORTED_OPTIONS
from ..models.common.seamless import SEAMLESS_OPTION
from .remote_model import find_local_code_in_options
from .workers.codec import is_plain_data

_REPORTED_AS_CODE = frozenset({"patches", "patches_replace", "optimized_attention_override"})


def find_unsupported_options(options: Options) -> Iterator[str]:
    """Describe each option that the forward pass reads, and that the workers cannot apply or are not sent.

    Workers are sent plain data only. Any other option is read, if at all, by wrappers, which run in this process.
    """
    yield from find_local_code_in_options(options)
    if options.get(SEAMLESS_OPTION):
        yield "Seamless Tiling, whose wrapped attention cannot be split by tokens"
    for name in sorted(SUPPORTED_OPTIONS - _REPORTED_AS_CODE):
        if not is_plain_data(options.get(name), tensors=False):
            yield f"the transformer option '{name}', which is not plain data"
