"""Which attention backend serves each call, when a flag, a node, a file or a LoRA selects one."""

import json
import math
import random
from unittest.mock import Mock

import comfy.ldm.modules.attention as backends
import comfy_kitchen
import pytest
import torch
import torch.nn.functional as F
from comfy.model_patcher import ModelPatcher
from torch import nn

from comfyui_plumbline.cache.keys import get_forward_key
from comfyui_plumbline.comfy_compat.module_configs import apply_module_configs
from comfyui_plumbline.kernels import grouped_attention
from comfyui_plumbline.kernels.attention import KERNEL_MODULE_NAME, attend, find_low_precision_source
from comfyui_plumbline.kernels.attention_backends import deserialize_override
from comfyui_plumbline.kernels.grouped_attention import KeyGroup, attend_by_group, to_attention_bias
from comfyui_plumbline.parallel.proxy import parallelize_model
from comfyui_plumbline.parallel.remote_model import find_local_code_in_options
from comfyui_plumbline.sampling.sample import attach_nag
from comfyui_plumbline.utils.messages import capture_messages
from comfyui_plumbline.verify.reference_pipeline import compute_max_error
from harness.direct import create_noise, run_sampler
from harness.releases import requires_current

pytestmark = requires_current("selectable attention backends")

MODEL_NAMES = ["qwen-image", "qwen-image-2.1", "z-image"]
INT8_SOURCES = ["flag", "node", "file", "flag and third-party override", "node and sparse node", "flag and sparse node"]
SPARSE_METHODS = ["comfy_kitchen_sol", "comfy_kitchen_spark"]


@pytest.fixture
def int8_kernel(monkeypatch):
    """Replace the CUDA-only int8 kernel with a mock whose output is twice the exact one."""
    kernel = Mock(side_effect=lambda q, k, v, **arguments: 2 * F.scaled_dot_product_attention(q, k, v, **arguments))
    monkeypatch.setattr(comfy_kitchen, "int8_attention", kernel)
    monkeypatch.setattr(comfy_kitchen, "int8_attention_is_available", lambda *_: True)
    monkeypatch.setattr(backends, "COMFY_KITCHEN_INT8_ATTENTION_IS_AVAILABLE", True)
    registry = backends.REGISTERED_ATTENTION_FUNCTIONS
    monkeypatch.setitem(registry, "comfy_kitchen_int8", backends.attention_comfy_kitchen_int8)
    return kernel


@pytest.fixture
def sparse_kernel(monkeypatch):
    """Let files select sparse attention on the CPU, where comfy-kitchen has a reference implementation of Sol."""
    monkeypatch.setattr(comfy_kitchen, "sol_attn_is_available", lambda *_: True)
    monkeypatch.setattr(comfy_kitchen, "sol_attn", kernel := Mock(wraps=comfy_kitchen.sol_attn))
    return kernel


def create_patcher():
    return ModelPatcher(nn.Module(), torch.device("cpu"), torch.device("cpu"))


def get_options(model):
    return model.model_options["transformer_options"]


def apply_backend_node(model, choice):
    from comfy_extras.nodes_model_advanced import ModelAttentionBackend

    return ModelAttentionBackend.execute(model, choice)[0]


def create_attention_module(method):
    config = torch.tensor(list(json.dumps({"attention": method}).encode()), dtype=torch.uint8)
    return nn.ModuleDict({KERNEL_MODULE_NAME: backends.ComfyAttention().with_config(config)})


def select_int8(source, monkeypatch):
    """Return the transformer options and the attention module with which `source` selects int8 attention."""
    from comfy_extras.nodes_sparse_attention import make_attention_override

    model = create_patcher()
    if source.startswith("flag"):
        monkeypatch.setattr(backends, "optimized_attention", backends.attention_comfy_kitchen_int8)
    if source.startswith("node"):
        model = apply_backend_node(model, "comfy kitchen attention")
    options, key = get_options(model), "optimized_attention_override"
    if source.endswith("third-party override"):
        options[key] = lambda function, *args, **kwargs: function(*args, **kwargs)
    if source.endswith("sparse node"):
        options[key] = make_attention_override(Mock(vsa=False), options.get(key))
    return options, create_attention_module("comfy_kitchen_int8") if source == "file" else nn.Module()


def create_qkv(query_count, key_count, dtype=torch.float32, head_dim=128):
    counts = query_count, key_count, key_count
    return [create_noise(1, count, 2, head_dim, seed=seed).to(dtype) for seed, count in enumerate(counts)]


def compute_dense_attention(q, k, v, mask=None):
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), mask).transpose(1, 2).flatten(2)


@pytest.mark.parametrize("source", INT8_SOURCES)
def test_only_unmasked_calls_use_int8(int8_kernel, monkeypatch, source):
    options, module = select_int8(source, monkeypatch)
    q, k, v = create_qkv(5, 9, torch.bfloat16)
    mask = q.new_full((5, 9), torch.finfo(q.dtype).min).triu(5)
    assert torch.equal(attend(q, k, v, options, module, mask), compute_dense_attention(q, k, v, mask))
    assert int8_kernel.call_count == 0
    assert torch.equal(attend(q, k, v, options, module), 2 * compute_dense_attention(q, k, v))


@pytest.mark.parametrize("source", INT8_SOURCES)
def test_log_sum_exp_never_uses_int8(int8_kernel, monkeypatch, source):
    options, module = select_int8(source, monkeypatch)
    q, k, v = create_qkv(5, 20, torch.bfloat16)
    groups = [KeyGroup(slice(0, 12)), KeyGroup(slice(12, 20), to_attention_bias(create_noise(1, 8), q.dtype))]
    first, second = attend_by_group(q, k, v, groups, options, module)
    scores = torch.einsum("blhd,bshd->blhs", q.float(), k.float()) / 128**0.5
    expected = (scores[..., 12:] + groups[1].bias).logsumexp(-1) - scores[..., :12].logsumexp(-1)
    assert torch.allclose(second.log_sum_exp - first.log_sum_exp, expected, atol=0.03)  # a few bf16 roundings
    assert all(torch.equal(call.args[2], v[:, :12].transpose(1, 2)) for call in int8_kernel.call_args_list)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_mask_stays_finite_when_scaled_by_log2_e(dtype):
    override = Mock(side_effect=lambda function, *args, **kwargs: function(*args, **kwargs))
    q, k, v = create_qkv(3, 3, dtype)
    mask = torch.tensor([[0, torch.finfo(dtype).min, -math.inf]], dtype=dtype)
    output = attend(q, k, v, {"optimized_attention_override": override}, mask=mask)
    assert (override.call_args.args[5] * math.log2(math.e)).isfinite().all()
    assert torch.equal(output, v[:, :1].flatten(2).expand_as(output))


@pytest.mark.parametrize("source", INT8_SOURCES)
def test_masked_call_passes_transformer_options_to_comfyui(int8_kernel, monkeypatch, source):
    options, module = select_int8(source, monkeypatch)
    monkeypatch.setattr(backends, "torus_match", torus_match := Mock(return_value=None))
    attend(*create_qkv(4, 6), options | {"torus": ["layout"]}, module, torch.zeros(4, 6))
    torus_match.assert_called_once_with(["layout"], 4, 6)


@pytest.mark.parametrize("method", SPARSE_METHODS)
@pytest.mark.parametrize("seed", range(8))
def test_unsupported_sparse_call_is_dense(sparse_kernel, method, seed):
    generator = random.Random(seed)
    key_count = generator.randint(1, 150)
    query_count, head_dim = (key_count + generator.randint(1, 70), 128) if seed % 2 else (key_count, 40)
    q, k, v = create_qkv(query_count, key_count, head_dim=head_dim)
    assert torch.equal(attend(q, k, v, {}, create_attention_module(method)), compute_dense_attention(q, k, v))


@pytest.mark.parametrize("query_count", [70, 130])
def test_supported_sparse_call_equals_comfyui(sparse_kernel, query_count):
    module, qkv = create_attention_module("comfy_kitchen_sol"), create_qkv(query_count, 130)
    output = attend(*qkv, {}, module)
    assert sparse_kernel.call_count == 1
    assert torch.equal(
        output, module[KERNEL_MODULE_NAME].function(*(x.transpose(1, 2) for x in qkv), 2, skip_reshape=True)
    )


@pytest.mark.parametrize("method", SPARSE_METHODS)
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_negative_prompt_runs_with_sparse_lora(pipelines, sparse_kernel, name, method):
    """These sequences fit one 64-token block, so sparse attention equals dense attention."""
    dense = attach_nag(pipelines.load_components(name).model, 4, 1.1, 0.6, 1)
    paths = [path for path, _ in dense.model.named_modules() if path.endswith(KERNEL_MODULE_NAME)]
    config = torch.tensor(list(json.dumps({"attention": method}).encode()), dtype=torch.uint8)
    apply_module_configs(sparse := dense.clone(), dict.fromkeys(paths, config))
    assert paths
    assert compute_max_error(run_sampler(sparse, sigmas=(1, 0)), run_sampler(dense, sigmas=(1, 0))) <= 1e-5


@pytest.mark.parametrize("choice", ["pytorch attention", "comfy kitchen attention"])
def test_builtin_backend_attends_once_per_group(int8_kernel, monkeypatch, choice):
    options = get_options(apply_backend_node(create_patcher(), choice))
    monkeypatch.setattr(backends, "optimized_attention", backends.attention_sub_quad)
    arguments = *create_qkv(5, 20), [KeyGroup(slice(0, 12)), KeyGroup(slice(12, 20))], options, nn.Module()
    list(attend_by_group(*arguments))  # the first call also validates the kernel
    monkeypatch.setattr(grouped_attention, "_call_kernel", kernel_call := Mock(wraps=grouped_attention._call_kernel))
    list(attend_by_group(*arguments))
    assert (kernel_call.call_count, int8_kernel.call_count) == (2, 0)


def test_each_builtin_backend_has_a_cache_key(int8_kernel):
    def get_cache_key(choice):
        return get_forward_key(nn.Module(), get_options(apply_backend_node(create_patcher(), choice)))

    assert get_cache_key("pytorch attention") == get_forward_key(nn.Module(), {}) is not None
    assert get_cache_key("comfy kitchen attention") == get_cache_key("comfy kitchen attention")
    assert get_cache_key("comfy kitchen attention") not in (None, get_cache_key("pytorch attention"))


THIRD_PARTY_FUNCTIONS = {
    "scaled queries": lambda q, *args, **kwargs: backends.attention_pytorch(q / 2, *args, **kwargs),
    "scaled output": lambda *args, **kwargs: backends.attention_pytorch(*args, **kwargs) / 2,
    "added argument": lambda *args, **kwargs: backends.attention_pytorch(*args, scale=0.5, **kwargs),
    "first block only": lambda *args, **kwargs: (
        args[0]
        if kwargs["transformer_options"].get("block_index") == 0
        else backends.attention_pytorch(*args, **kwargs)
    ),
    "decorated": backends.wrap_attn(lambda q, *_, **__: q),
}


@pytest.mark.parametrize("name", THIRD_PARTY_FUNCTIONS)
def test_third_party_function_is_not_detected_as_builtin_backend(name):
    (model := create_patcher()).set_model_optimized_attention(THIRD_PARTY_FUNCTIONS[name])
    assert get_forward_key(nn.Module(), get_options(model)) is None
    assert list(find_local_code_in_options(get_options(model)))


def test_worker_rejects_unknown_backend_name():
    with pytest.raises(ValueError, match="no attention backend 'wrap_attn'"):
        deserialize_override({"optimized_attention_override": "wrap_attn"})


@pytest.mark.parametrize("source", ["node", "file"])
def test_compiled_calls_select_the_same_backends(int8_kernel, monkeypatch, source):
    monkeypatch.setattr(comfy_kitchen, "int8_attention", lambda q, *_, **__: torch.zeros_like(q))
    options, module = select_int8(source, monkeypatch)
    qkv, mask = create_qkv(5, 9, torch.bfloat16), create_noise(5, 9).bfloat16()
    compiled = torch.compile(attend, backend="eager", fullgraph=True)
    assert torch.equal(compiled(*qkv, options, module, mask), compute_dense_attention(*qkv, mask))
    assert not compiled(*qkv, options, module).any()


def test_overflow_error_names_the_node_only_for_int8(int8_kernel):
    assert find_low_precision_source(apply_backend_node(create_patcher(), "pytorch attention")) is None
    assert "node" in find_low_precision_source(apply_backend_node(create_patcher(), "comfy kitchen attention"))


@pytest.mark.usefixtures("isolated_workers")
def test_parallel_workers_use_the_selected_backend(pipelines):
    """The CFG split keeps the shapes of a single device, so only another backend changes the rounding."""

    def sample_in_parallel(model):
        with capture_messages() as messages:
            samples = run_sampler(parallelize_model(model, "cpu,cpu", "cfg", "auto"), cfg=3, sigmas=(1, 0))
        assert "computed in parallel" in "\n".join(messages)
        return samples

    model = pipelines.load_components("qwen-image").model
    default = sample_in_parallel(model)
    assert torch.equal(sample_in_parallel(apply_backend_node(model, "pytorch attention")), default)
    (model := model.clone()).set_model_optimized_attention(backends.attention_basic)
    assert 0 < compute_max_error(sample_in_parallel(model), default) <= 1e-5
