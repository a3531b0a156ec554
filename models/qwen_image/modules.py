"""Protocols for the attributes that the forward pass reads from Qwen-Image's diffusion model, from any loader."""

from typing import Protocol

from torch import nn

from ..common.modules import BlockList, FunProjections, OutputNorm, TimestepEmbedder


class QwenAttention(Protocol):
    to_q: nn.Linear
    to_k: nn.Linear
    to_v: nn.Linear
    add_q_proj: nn.Linear
    add_k_proj: nn.Linear
    add_v_proj: nn.Linear
    to_add_out: nn.Linear
    to_out: tuple[nn.Linear]
    norm_q: nn.RMSNorm
    norm_k: nn.RMSNorm
    norm_added_q: nn.RMSNorm
    norm_added_k: nn.RMSNorm


class GELUProjection(Protocol):
    proj: nn.Linear


class QwenMLP(Protocol):
    net: tuple[GELUProjection, nn.Module, nn.Linear]


class QwenBlock(Protocol):
    attn: QwenAttention
    txt_mlp: QwenMLP
    img_mlp: QwenMLP
    txt_mod: tuple[nn.SiLU, nn.Linear]
    img_mod: tuple[nn.SiLU, nn.Linear]


class QwenTimeEmbedding(Protocol):
    timestep_embedder: TimestepEmbedder
    addition_t_embedding: nn.Embedding  # only in Layered


class QwenBackbone(Protocol):
    """The modules that the model and an InstantX ControlNet both have."""

    time_text_embed: QwenTimeEmbedding
    txt_norm: nn.RMSNorm
    txt_in: nn.Linear
    img_in: nn.Linear
    transformer_blocks: BlockList[QwenBlock]


class QwenModules(QwenBackbone, Protocol):
    pe_embedder: nn.Module
    norm_out: OutputNorm
    proj_out: nn.Linear


class InstantXModules(QwenBackbone, Protocol):
    controlnet_x_embedder: nn.Linear
    controlnet_blocks: BlockList[nn.Linear]


class QwenFunBlock(QwenBlock, FunProjections, Protocol):
    """A block of a Fun ControlNet."""


class QwenFunModules(Protocol):
    control_img_in: nn.Linear
    control_blocks: BlockList[QwenFunBlock]
