"""ComfyUI's Seamless Tiling. Its attention wraps the image edges, given the token layout of the sequence."""

from collections.abc import Sequence

from torch import Tensor

from ...comfy_compat.later_features import build_torus_layout
from ...comfy_compat.types import Options
from .inputs import Condition
from .layout import Span

SEAMLESS_OPTION = "seamless_tiling"  # (wrap_y, wrap_x), set by the built-in node


def check_seamless(condition: Condition, options: Options) -> None:
    if options.get(SEAMLESS_OPTION) and condition.attention_guidance:
        raise ValueError(
            "Prompt weights, image weights, regions and Plumbline Negative cannot run with Seamless Tiling. Remove "
            "Seamless Tiling, or use a plain prompt and a negative with CFG above 1."
        )


def enable_wrapping(
    options: Options, rope: Tensor, images: Sequence[Span], texts: Sequence[Span], first_query: int = 0
) -> None:
    """Make attention over a sequence with this `rope` wrap, if `options` enable Seamless Tiling.

    `images` are the target and then the references that are aligned with it. The keys of `texts` move with each block
    of queries. `first_query` is the sequence index of the first token that attends to the whole sequence.
    """
    if not (axes := options.get(SEAMLESS_OPTION)):
        return
    target = images[0]
    assert target.grid
    frames = [(span.start, span.length // target.grid.area) for span in images]
    layout = build_torus_layout(
        rope.shape[1],
        frames,
        [(span.start, span.stop) for span in texts if span.length],
        (frames[0][1], target.grid.height, target.grid.width),
        axes,
        rope[0, target.start : target.start + target.grid.area, 0],
        q_start=first_query,
    )
    options["torus"] = [*options.get("torus", ()), layout]
