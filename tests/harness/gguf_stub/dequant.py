"""A tensor subclass that holds packed GGUF data and reports the dequantized shape."""

import gguf
import torch


class PackedTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def from_tensor(cls, stored, tensor_type, tensor_shape):
        packed = stored.as_subclass(cls)
        packed.tensor_type, packed.tensor_shape = tensor_type, tensor_shape
        return packed

    @property
    def shape(self):
        return self.tensor_shape

    def to(self, *args, **kwargs):
        return self.from_tensor(super().to(*args, **kwargs), self.tensor_type, self.tensor_shape)

    def detach(self):
        return self

    def dequantize_weight(self):
        return torch.tensor(gguf.dequantize(self.numpy(), self.tensor_type))
