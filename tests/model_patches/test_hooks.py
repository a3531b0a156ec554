"""Each patch point of the built-in models works on Plumbline's, or raises an error that names it."""

from functools import cache

import pytest
import torch
from comfy_api.torch_helpers import set_torch_compile_wrapper
from comfy_extras.nodes_easycache import EasyCacheNode
from comfy_extras.nodes_torch_compile import skip_torch_compile_dict

from comfyui_plumbline.conditioning.encode import encode_conditioning
from comfyui_plumbline.conditioning.images import to_image_tensor
from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.loading.pipeline import load_pipeline
from comfyui_plumbline.lora.weight_adapters import build_builtin_delta
from comfyui_plumbline.models import VARIANTS
from comfyui_plumbline.sampling.decode import decode_latent
from comfyui_plumbline.sampling.sample import run_sampling
from comfyui_plumbline.verify.reference_pipeline import ImageJob, compute_max_error, generate_reference_image
from harness.direct import create_conditioning, create_latent, create_noise, remove_wrappers, run_sampler
from harness.server import FAMILIES, PARITY_TOLERANCE, compute_image_error, create_image

QWEN, QWEN_21, Z_IMAGE = FAMILIES
SHIFT = create_noise(384)
RECORDED_OPTIONS = ("block_index", "total_blocks", "block_type", "img_slice", "reference_image_num_tokens")


@pytest.fixture(scope="module")
def load_components(server):
    load = cache(lambda name: load_pipeline(server.get_pipeline_directory(name), "fp32"))
    yield load
    load.cache_clear()


def snapshot_value(value):
    if isinstance(value, dict) and "wrappers" in value:
        return {name: repr(value.get(name)) for name in RECORDED_OPTIONS}
    if isinstance(value, dict):
        return {name: snapshot_value(item) for name, item in value.items()}
    return value.clone() if isinstance(value, torch.Tensor) else repr(value)


def assert_same_arguments(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for name in expected:
            assert_same_arguments(actual[name], expected[name])
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, atol=1e-4 * float(expected.abs().max()), rtol=0)
    else:
        assert actual == expected


# Each hook changes the result, and passes all its arguments to `record`.


def add_post_input_patch(model, record):
    def apply_patch(arguments):
        record(arguments)
        extended = {
            name: torch.cat([arguments[name], arguments[name][:, :3] + 1], dim=1) for name in ("img", "img_ids")
        }
        return arguments | extended | {"txt": arguments["txt"] * 2, "txt_ids": arguments["txt_ids"] + 3}

    model.set_model_patch(apply_patch, "post_input")


def add_attn1_patch(model, record):
    def apply_patch(q, k, v, **kwargs):
        record({"q": q, "k": k, "v": v, **kwargs})
        return {"q": q * 2, "v": v.flip(2), "pe": kwargs["pe"].roll(1, dims=2)}

    model.set_model_patch(apply_patch, "attn1_patch")


def build_block_patch(name):
    def add_hook(model, record):
        def apply_patch(arguments):
            record(arguments)
            return {"img": arguments["img"] * 0.9 + arguments["block_index"], "txt": arguments["txt"] * 1.1}

        model.set_model_patch(apply_patch, name)

    return add_hook


def add_block_replacement(model, record):
    def apply_patch(arguments, extra):
        record(arguments)
        changed = {"img": arguments["img"] + SHIFT, "vec": arguments["vec"] / 2, "pe": arguments["pe"].flip(2)}
        return extra["original_block"](arguments | changed)

    model.set_model_patch_replace(apply_patch, "dit", "double_block", 1)


def add_attention_override(model, record):
    def override_attention(attend, q, k, v, heads, *args, **kwargs):
        record({"heads": heads, "skip_reshape": kwargs["skip_reshape"]})
        return attend(q / 2, k, v, heads, *args, **kwargs)

    model.model_options["transformer_options"]["optimized_attention_override"] = override_attention


def set_rope_options(model, _):
    model.set_model_rope_options(scale_x=2, shift_x=1, scale_y=0.5, shift_y=3, scale_t=1, shift_t=0)


def add_model_wrapper(model, _):
    def wrap_call(executor, x, timestep, text, *args, **kwargs):
        return executor(x, timestep / 2, text * timestep[0], *args, **kwargs)

    model.add_wrapper_with_key("diffusion_model", "another pack", wrap_call)


def add_function_wrapper(model, _):
    def wrap_call(apply, call):
        conds = call["c"] | {"c_crossattn": call["c"]["c_crossattn"] + call["timestep"][0]}
        return apply(call["input"], call["timestep"] / 2, **conds)

    model.set_model_unet_function_wrapper(wrap_call)


COMMON_HOOKS = {
    "attention": add_attention_override,
    "model wrapper": add_model_wrapper,
    "function wrapper": add_function_wrapper,
}
HOOKS = {
    QWEN: COMMON_HOOKS
    | {
        "post_input": add_post_input_patch,
        "attn1_patch": add_attn1_patch,
        "double_block": build_block_patch("double_block"),
        "replacement": add_block_replacement,
    },
    Z_IMAGE: COMMON_HOOKS
    | {
        "rope_options": set_rope_options,
        **{name: build_block_patch(name) for name in ("noise_refiner", "double_block")},
    },
}


def build_reference_prompt(model, method, *sizes):
    latents = [create_latent(model, *size, seed=3 + index) for index, size in enumerate(sizes)]
    return create_conditioning(reference_latents=latents, reference_latents_method=method)


@pytest.mark.parametrize(("name", "hook"), [(name, hook) for name in HOOKS for hook in HOOKS[name]])
def test_hook_arguments_and_output_match_builtin(load_components, name, hook):
    """On even grids in fp32, the built-in model's RoPE positions are also correct."""
    base_model = load_components(name).model
    positive = (
        build_reference_prompt(base_model, "index_timestep_zero", (4, 8)) if name == QWEN else create_conditioning()
    )

    def sample_with_hook(model):
        model, calls = model.clone(), []
        HOOKS[name][hook](model, lambda arguments: calls.append(snapshot_value(arguments)))
        return run_sampler(model, positive), calls

    actual, actual_calls = sample_with_hook(base_model)
    expected, expected_calls = sample_with_hook(remove_wrappers(base_model))
    assert compute_max_error(actual, expected) <= PARITY_TOLERANCE
    assert compute_max_error(actual, run_sampler(base_model, positive)) > 10 * PARITY_TOLERANCE
    if hook == "attention":  # Plumbline refines Z-Image's caption only once
        actual_calls, expected_calls = actual_calls[-1:], expected_calls[-1:]
    for actual_call, expected_call in zip(actual_calls, expected_calls, strict=True):
        assert_same_arguments(actual_call, expected_call)


@pytest.mark.parametrize("method", ["index", "index_timestep_zero", "negative_index", "offset"])
def test_qwen_reference_methods_match_builtin(load_components, method):
    model = load_components(QWEN).model
    positive = build_reference_prompt(model, method, (4, 8), (8, 4), (4, 4))
    assert (
        compute_max_error(run_sampler(model, positive), run_sampler(remove_wrappers(model), positive))
        <= PARITY_TOLERANCE
    )


def test_qwen_applies_prompt_padding_mask(load_components):
    model = load_components(QWEN).model
    positive = create_conditioning(attention_mask=torch.tensor([[1, 1, 1, 1, 0, 0, 0]]))
    assert (
        compute_max_error(run_sampler(model, positive), run_sampler(model, [[positive[0][0][:, :4], {}]]))
        <= PARITY_TOLERANCE
    )


@pytest.mark.parametrize("name", HOOKS)
def test_easycache_matches_builtin(load_components, name):
    base_model, sigmas = load_components(name).model, torch.linspace(1, 0, 9).tolist()
    cached = EasyCacheNode.execute(base_model, 3.0, 0.0, 1.0, False).result[0]
    actual = run_sampler(cached, sigmas=sigmas)
    assert compute_max_error(actual, run_sampler(remove_wrappers(cached), sigmas=sigmas)) <= PARITY_TOLERANCE
    assert compute_max_error(actual, run_sampler(base_model, sigmas=sigmas)) > 10 * PARITY_TOLERANCE


# ComfyUI 0.30 has no 2.1, so each of its patches is paired with an equivalent hook on the reference model.


def scale_output(layer, factor):
    return layer.register_forward_hook(lambda _, __, out: out * factor)


def transform_block_input(block, transform):
    def transform_input(_, args, kwargs):
        return args, kwargs | {"hidden_states": transform(kwargs["hidden_states"])}

    return block.register_forward_pre_hook(transform_input, with_kwargs=True)


def scale_queries(transformer):
    return [scale_output(block.attn.norm_q, 0.5) for block in transformer.transformer_blocks]


def replace_qwen21_block(arguments, extra):
    return {"img": extra["original_block"](arguments | {"img": arguments["img"] + SHIFT})["img"]}


HOOKS_21 = {
    "post_input": (
        lambda model: model.set_model_patch(lambda arguments: {"img": arguments["img"] + SHIFT}, "post_input"),
        lambda transformer: [transform_block_input(transformer.transformer_blocks[0], lambda x: x + SHIFT)],
    ),
    "attn1_patch": (
        lambda model: model.set_model_patch(lambda q, k, v, **_: {"q": q / 2}, "attn1_patch"),
        scale_queries,
    ),
    "attention": (lambda model: add_attention_override(model, lambda _: None), scale_queries),
    "single_block": (
        lambda model: model.set_model_patch(lambda arguments: {"img": arguments["img"] * 0.7}, "single_block"),
        lambda transformer: [scale_output(block, 0.7) for block in transformer.transformer_blocks],
    ),
    "replacement": (
        lambda model: model.set_model_patch_replace(replace_qwen21_block, "dit", "single_block", 1),
        lambda transformer: [transform_block_input(transformer.transformer_blocks[1], lambda x: x + SHIFT)],
    ),
}


@pytest.mark.parametrize("hook", HOOKS_21)
def test_qwen21_hook_matches_reference(server, load_components, hook):
    job = ImageJob(size=Size(288, 256), steps=2, references=[create_image(288, 256)])
    (model, clip, vae), (add_hook, equivalent) = load_components(QWEN_21), HOOKS_21[hook]
    handles = equivalent(server.load_reference_pipeline(QWEN_21).transformer)
    expected = generate_reference_image(server.load_reference_pipeline(QWEN_21), job)
    for handle in handles:
        handle.remove()
    add_hook(model := model.clone())
    encoded = encode_conditioning(
        VARIANTS[QWEN_21], clip, vae, job.prompt, "", job.size, images={1: to_image_tensor(job.references[0])}
    )
    assert (
        compute_image_error(decode_latent(run_sampling(model, *encoded, job.seed, job.steps), vae, "keep")[0], expected)
        <= PARITY_TOLERANCE
    )
    assert compute_image_error(server.get_reference_image(QWEN_21, job), expected) > 10 * PARITY_TOLERANCE


@pytest.mark.parametrize(
    ("name", "hook", "expected_name"),
    [
        (QWEN_21, build_block_patch("double_block"), "'double_block'"),
        (QWEN_21, set_rope_options, "'rope_options'"),
        (QWEN_21, add_block_replacement, "'double_block' block replacement"),
        (QWEN, build_block_patch("noise_refiner"), "'noise_refiner'"),
        (Z_IMAGE, add_attn1_patch, "'attn1_patch'"),
    ],
)
def test_unsupported_hook_raises_with_its_name(load_components, name, hook, expected_name):
    hook(model := load_components(name).model.clone(), print)
    with pytest.raises(ValueError, match=f"does not support the model patch {expected_name}"):
        run_sampler(model)


@pytest.mark.parametrize("path", ["transformer_blocks.1.forward", "transformer_blocks.0.attn.forward", "_forward"])
def test_replaced_module_method_raises_with_its_path(load_components, path):
    base_model = load_components(QWEN).model
    before, model = run_sampler(base_model), base_model.clone()
    original = model.get_model_object(f"diffusion_model.{path}")
    model.add_object_patch(f"diffusion_model.{path}", lambda *args, **kwargs: original(*args, **kwargs))
    with pytest.raises(ValueError, match=f"Another node has replaced diffusion_model.{path}"):
        run_sampler(model)
    assert torch.equal(run_sampler(base_model), before)


def test_replaced_layer_forward_is_called(load_components):
    base_model, path = load_components(QWEN).model, "diffusion_model.transformer_blocks.0.img_mlp.net.2.forward"
    model, original = base_model.clone(), base_model.get_model_object(path)
    model.add_object_patch(path, lambda x: 2 * original(x))
    assert compute_max_error(run_sampler(model), run_sampler(remove_wrappers(model))) <= PARITY_TOLERANCE
    assert compute_max_error(run_sampler(model), run_sampler(base_model)) > 10 * PARITY_TOLERANCE


def add_single_layer_lora(model, index):
    """Return a clone of `model` with a LoRA on square layer `index` of the second block."""
    keys = [key for key, weight in model.model.state_dict().items() if ".1." in key and weight.shape == (384, 384)]
    delta = build_builtin_delta({"lora_up.weight": create_noise(384, 2), "lora_down.weight": create_noise(2, 384)})
    model = model.clone()
    model.add_patches({keys[index]: delta})
    return model


def compile_model(model, graphs):
    """Compile `model` as TorchCompileModel does, with a backend that only appends to `graphs`."""

    def collect_graph(graph, _, **__):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    set_torch_compile_wrapper(model := model.clone(), collect_graph, {"guard_filter_fn": skip_torch_compile_dict})
    return model


@pytest.mark.parametrize("name", FAMILIES)
def test_torch_compile_model_compiles_the_whole_forward_pass_once(load_components, name):
    base_model, graphs = add_single_layer_lora(load_components(name).model, 0), []
    model = compile_model(base_model, graphs)
    for positive, sigmas in (
        (create_conditioning(), (1.0, 0.7, 0.4, 0.0)),
        (create_conditioning(seed=9), (0.9, 0.2, 0.0)),
    ):
        assert (
            compute_max_error(
                run_sampler(model, positive, sigmas=sigmas), run_sampler(base_model, positive, sigmas=sigmas)
            )
            <= PARITY_TOLERANCE
        )
    assert sum(any("linear" in str(node.target) for node in graph.graph.nodes) for graph in graphs) == 1


@pytest.mark.parametrize("has_graph_break", [False, True])
def test_compiled_model_applies_lora_on_different_layer(load_components, has_graph_break):
    """With a graph break, small functions are compiled separately, and each is shared by many layers."""
    base_model = load_components(QWEN).model.clone()
    if has_graph_break:
        base_model.set_model_patch(torch.compiler.disable(lambda arguments: arguments), "double_block")
    model = compile_model(base_model, [])
    for index in (0, 1):
        assert (
            compute_max_error(
                run_sampler(add_single_layer_lora(model, index)), run_sampler(add_single_layer_lora(base_model, index))
            )
            <= PARITY_TOLERANCE
        )
