"""Protocols for the attributes that the forward pass reads from Z-Image's diffusion model, from any loader."""

from typing import Protocol

from torch import Tensor, nn

from ..common.modules import BlockList, FunProjections


class ZAttention(Protocol):
    qkv: nn.Linear
    out: nn.Linear
    q_norm: nn.RMSNorm
    k_norm: nn.RMSNorm


class ZFeedForward(Protocol):
    w1: nn.Linear
    w2: nn.Linear
    w3: nn.Linear


class ZBlock(Protocol):
    attention: ZAttention
    feed_forward: ZFeedForward
    attention_norm1: nn.RMSNorm
    attention_norm2: nn.RMSNorm
    ffn_norm1: nn.RMSNorm
    ffn_norm2: nn.RMSNorm
    adaLN_modulation: tuple[nn.Linear]  # not in the context refiner


class ZTimeEmbedding(Protocol):
    mlp: tuple[nn.Linear, nn.SiLU, nn.Linear]


class ZFinalLayer(Protocol):
    adaLN_modulation: tuple[nn.SiLU, nn.Linear]
    linear: nn.Linear


class ZModules(Protocol):
    rope_embedder: nn.Module
    t_embedder: ZTimeEmbedding
    time_scale: float
    cap_embedder: tuple[nn.RMSNorm, nn.Linear]
    x_embedder: nn.Linear
    cap_pad_token: Tensor
    x_pad_token: Tensor
    context_refiner: BlockList[ZBlock]
    noise_refiner: BlockList[ZBlock]
    layers: BlockList[ZBlock]
    final_layer: ZFinalLayer


class ZFunBlock(ZBlock, FunProjections, Protocol):
    """A block of a Fun ControlNet. The refiner of version 1 has neither projection."""


class ZFunModules(Protocol):
    control_x_embedder: nn.Linear
    control_noise_refiner: BlockList[ZFunBlock]
    control_layers: BlockList[ZFunBlock]
