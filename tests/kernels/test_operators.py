"""Every implementation of every operator equals the operator's PyTorch reference."""

import comfy.ops
import pytest
import torch
from comfy.quant_ops import QuantizedTensor

from comfyui_plumbline import kernels
from comfyui_plumbline.comfy_compat.layers import build_rope_embedder
from comfyui_plumbline.kernels import dispatch
from comfyui_plumbline.kernels.grouped_attention import KeyGroup, to_attention_bias
from comfyui_plumbline.kernels.joint_qkv import QKVStream
from comfyui_plumbline.models.common.embeddings import compute_rope
from comfyui_plumbline.models.common.linear import LinearExecutor
from harness.direct import create_noise
from harness.layers import build_layer_model

WIDTH, LENGTH, SPLIT_INDEX = 256, 144, 48
LINEAR = LinearExecutor({})
OPERATORS = {name: value for name, value in vars(kernels).items() if isinstance(value, dispatch.Operator)}
IMPLEMENTATIONS = [
    pytest.param(name, is_supported, implementation, id=f"{name}-{implementation.__name__}")
    for name, operator in OPERATORS.items()
    for is_supported, implementation in operator.implementations
]


def create_tokens(seed=0, length=LENGTH, batch_size=1):
    return create_noise(batch_size, length, WIDTH, seed=seed)


def create_heads(count):
    return [kernels.split_heads(create_tokens(seed)) for seed in range(count)]


def create_modulation(seed, segment_count=1, batch_size=1):
    return create_noise(segment_count, batch_size, 1, WIDTH, seed=seed)


def create_layer(seed=0, inputs=WIDTH, bias=True):
    layer = build_layer_model("int8_convrot", WIDTH, inputs, torch.float32, bias)[0].model.diffusion_model.layer
    layer.weight._params.scale.mul_(1 + seed / 4)
    return layer


def create_norm(seed, width=kernels.HEAD_SIZE):
    norm = comfy.ops.manual_cast.RMSNorm(width, eps=1e-6)
    norm.weight = torch.nn.Parameter(create_noise(width, seed=seed), requires_grad=False)
    return norm


def create_rope(length=LENGTH):
    return compute_rope(build_rope_embedder(10000, (16, 56, 56)), create_noise(length, 3, seed=9))


def create_stream(seed, length):
    layers, norms = [create_layer(seed + index) for index in range(3)], (create_norm(seed), create_norm(seed + 1))
    modulation = create_modulation(seed), create_modulation(seed + 1)
    return QKVStream(create_tokens(seed, length), *modulation, layers, norms, create_rope(length), LINEAR, None)


# Each function returns new argument lists, because an implementation may overwrite its arguments.
CASES = {
    "modulated_layer_norm": lambda: [
        (create_tokens(batch_size=2), create_modulation(1, 2, 2), shifts, split_index)
        for shifts in (None, create_modulation(2, 2, 2))
        for split_index in (None, SPLIT_INDEX)
    ],
    "modulated_rms_norm": lambda: [(create_tokens(), create_norm(1, WIDTH), create_modulation(2)[0])],
    "rms_norm_rope": lambda: [(*create_heads(2), create_rope(), create_norm(3), create_norm(4), 1e-6)],
    "apply_rope": lambda: [(*create_heads(1), create_rope())],
    "apply_activation": lambda: [(create_tokens(), name) for name in ("gelu_tanh", "swiglu")],
    "gated_residual": lambda: [
        (create_tokens(), create_tokens(1), create_modulation(2, 2), index) for index in (None, SPLIT_INDEX)
    ],
    "activation_linear": lambda: [
        (create_noise(1, LENGTH, width), create_layer(), LINEAR, name)
        for name, width in (("gelu_tanh", WIDTH), ("swiglu", 2 * WIDTH))
    ],
    "linear_gated_residual": lambda: [
        (create_tokens(), create_layer(), LINEAR, create_tokens(1), create_modulation(2, count), index, name)
        for count, index in ((1, None), (2, SPLIT_INDEX), (2, 0))
        for name in (None, "gelu_tanh")
    ],
    "shared_input_linear": lambda: [(create_tokens(), [create_layer(seed) for seed in range(3)], LINEAR)],
    "swiglu_projection": lambda: [(create_tokens(), *(create_layer(seed, bias=False) for seed in range(3)), LINEAR)],
    "joint_qkv": lambda: [(create_stream(0, 5), create_stream(3, LENGTH), 1e-6)],
    "attend": lambda: [
        (*create_heads(3), {}, None, mask) for mask in (None, create_noise(LENGTH, LENGTH), create_noise(1, 1, LENGTH))
    ],
    "attend_by_group": lambda: [
        (
            *create_heads(3),
            [KeyGroup(slice(100)), KeyGroup(slice(100, None), to_attention_bias(create_noise(1, 44), torch.float32))],
            {},
            None,
        )
    ],
}


def flatten_result(name, result):
    if name == "swiglu_projection":  # an implementation may leave the activation to the next layer
        result = kernels.apply_activation(*result)
    if isinstance(result, torch.Tensor):
        return [result]
    return [tensor for part in result for tensor in flatten_result(None, part)]


def test_every_operator_has_cases():
    assert CASES.keys() == OPERATORS.keys()


@pytest.mark.parametrize(("name", "is_supported", "implementation"), IMPLEMENTATIONS)
@torch.no_grad()
def test_implementation_equals_reference(monkeypatch, name, is_supported, implementation):
    if name == "linear_gated_residual" and not hasattr(QuantizedTensor, "linear_input_act"):
        pytest.skip("this ComfyUI has no kernel with a fused residual")
    expected = [flatten_result(name, OPERATORS[name].reference(*arguments)) for arguments in CASES[name]()]
    monkeypatch.setattr(dispatch, "is_on_accelerator", lambda _: True)
    supported = [case for case in zip(CASES[name](), expected, strict=True) if is_supported(*case[0])]
    assert supported
    for arguments, expected_tensors in supported:
        for actual, tensor in zip(flatten_result(name, implementation(*arguments)), expected_tensors, strict=True):
            assert actual.shape == tensor.shape
            assert (actual - tensor).norm() <= 1e-4 * tensor.norm()


def test_graph_breaks_in_operators_do_not_reach_the_recompile_limit():
    operators = [dispatch.Operator(torch.compiler.disable(torch.neg)) for _ in range(12)]
    for implementation_count, operator in enumerate(operators):
        for _ in range(implementation_count):
            operator.register(lambda x: False)(torch.neg)

    @torch.compile(backend="eager")
    def run_operators(x):
        for operator in operators:
            x = operator(x)
        return x

    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        assert torch.equal(run_operators(torch.ones(2)), torch.ones(2))
