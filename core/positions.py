"""RoPE positions (frame, row, column), in fp32."""

from collections.abc import Sequence

import torch

from .sizes import Size


def build_image_positions(token_grid: Size, frame: int, device: torch.device) -> torch.Tensor:
    """Return positions centered on `token_grid`. An odd side has its extra token on the negative side."""
    columns, rows = (torch.arange(n // 2 - n, n // 2, dtype=torch.float32, device=device) for n in token_grid)
    return torch.cartesian_prod(rows.new_full((1,), frame), rows, columns)


def build_text_positions(start: int, count: int, device: torch.device) -> torch.Tensor:
    return torch.arange(start, start + count, dtype=torch.float32, device=device)[:, None].expand(count, 3)


def build_mrope_positions(
    text_lengths: Sequence[int], image_grids: Sequence[Size], device: torch.device
) -> torch.Tensor:
    """Return the text encoders' M-RoPE positions for text runs with an image between each two.

    An image advances the position by the longer side of its token grid.
    """
    parts, start = [build_text_positions(0, text_lengths[0], device)], text_lengths[0]
    for token_grid, text_length in zip(image_grids, text_lengths[1:], strict=True):
        frame, rows, columns = (torch.arange(n, dtype=torch.float32, device=device) for n in (1, *reversed(token_grid)))
        parts += [
            start + torch.cartesian_prod(frame, rows, columns),
            build_text_positions(start + max(token_grid), text_length, device),
        ]
        start += max(token_grid) + text_length
    return torch.cat(parts)
