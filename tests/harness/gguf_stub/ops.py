"""A linear layer that dequantizes its weight on each call. It does not support merged LoRAs."""

import comfy.ops
import torch

from .dequant import PackedTensor


class StubOperations(comfy.ops.manual_cast):
    class Linear(comfy.ops.manual_cast.Linear):
        dequant_dtype = patch_dtype = None

        def _load_from_state_dict(self, tensors, prefix, *_):
            for name in ("weight", "bias"):
                tensor = tensors.get(prefix + name)
                setattr(self, name, None if tensor is None else torch.nn.Parameter(tensor, requires_grad=False))

        def is_ggml_quantized(self):
            return isinstance(self.weight, PackedTensor)

        def cast_bias_weight(self, x):
            weight = self.weight.dequantize_weight() if self.is_ggml_quantized() else self.weight
            return weight.to(x), None if self.bias is None else self.bias.to(x)

        def forward(self, x):
            return torch.nn.functional.linear(x, *self.cast_bias_weight(x))
