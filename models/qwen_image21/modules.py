"""Protocols for the attributes that the forward pass reads from Qwen-Image 2.1's diffusion model, from any loader."""

from typing import Protocol

from torch import nn

from ..common.modules import BlockList, FunProjections, OutputNorm, TimestepEmbedder


class Qwen21Attention(Protocol):
    to_q: nn.Linear
    to_k: nn.Linear
    to_v: nn.Linear
    to_out: tuple[nn.Linear]
    norm_q: nn.RMSNorm
    norm_k: nn.RMSNorm


class Qwen21MLP(Protocol):
    """Has either `gate_up`, or `gate_layer` and `proj`."""

    gate_up: nn.Linear
    gate_layer: nn.Linear
    proj: nn.Linear
    out: nn.Linear


class Qwen21Block(Protocol):
    attn: Qwen21Attention
    img_mlp: Qwen21MLP


class Qwen21TimeEmbedding(Protocol):
    timestep_embedder: TimestepEmbedder


class Qwen21TextEmbedding(Protocol):
    text_norm: nn.RMSNorm
    in_layer: nn.Linear
    out_layer: nn.Linear


class Qwen21Modules(Protocol):
    pe_embedder: nn.Module
    time_text_embed: Qwen21TimeEmbedding
    modulation: tuple[nn.SiLU, nn.Linear]
    txt_in: Qwen21TextEmbedding
    img_in: nn.Linear
    transformer_blocks: BlockList[Qwen21Block]
    norm_out: OutputNorm
    proj_out: nn.Linear


class Qwen21FunBlock(Qwen21Block, FunProjections, Protocol):
    """A block of a Fun ControlNet."""


class Qwen21FunModules(Protocol):
    control_img_in: nn.Linear
    control_blocks: BlockList[Qwen21FunBlock]
