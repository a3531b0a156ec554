"""Any wrapper between the sampler and the forward pass may modify its inputs. One that does not adds no FLOPs."""

from functools import cache

import comfy.samplers
import pytest
import torch
from comfy.conds import CONDList, CONDRegular
from torch.utils.flop_counter import FlopCounterMode

from comfyui_plumbline.cache.store import RESULT_CACHE
from comfyui_plumbline.loading.pipeline import load_pipeline
from comfyui_plumbline.verify.reference_pipeline import compute_max_error
from harness.direct import create_conditioning, create_latent, create_noise, run_sampler
from harness.tiny_models import get_tiny_pipeline

EDIT, QWEN_21, Z_IMAGE = "qwen-image-edit-2511", "qwen-image-2.1", "z-image"
TOLERANCE = 1e-5


@cache
def load_tiny_model(name):
    return load_pipeline(get_tiny_pipeline(name, heads=2, depth=4), "fp32").model


@pytest.fixture(scope="module", autouse=True)
def clear_model_cache():
    yield
    load_tiny_model.cache_clear()


def build_positive(name):
    references = {"reference_latents": [create_latent(load_tiny_model(name), 8, 8, seed=3)]}
    return create_conditioning(**{EDIT: references, QWEN_21: references | {"image_slots": [3]}, Z_IMAGE: {}}[name])


# Each change takes the text, the references and the timestep. None modifies them in the first step.
CHANGES = {
    "text": lambda text, references, t: (text.flip(1) if t[0] < 1 else text, references, t),
    "reference": lambda text, references, t: (text, [x * (0.5 if t[0] < 1 else 1) for x in references], t),
    "timestep": lambda text, references, t: (text, references, t * 0.9 if t[0] < 1 else t),
    "nothing": lambda *args: args,
}


def change_conds(change, conds, t):
    """Return `conds` and `t` with `change` applied. The conditionings keep their UUIDs."""
    if conds is None:
        return None, t
    ((cond, tensors),) = ((cond, cond["model_conds"]) for cond in conds)
    text, references, t = change(tensors["c_crossattn"].cond, getattr(tensors.get("ref_latents"), "cond", []), t)
    changed = {"c_crossattn": CONDRegular(text)} | ({"ref_latents": CONDList(references)} if references else {})
    return [cond | {"model_conds": tensors | changed}], t


def change_arguments(change, text, t, kwargs):
    text, references, t = change(text, kwargs.get("ref_latents", []), t)
    return text, t, kwargs | ({"ref_latents": references} if references else {})


def call_with_changed_conds(guider, change, t, call):
    original_conds = guider.conds
    positive, t = change_conds(change, original_conds["positive"], t)
    guider.conds = original_conds | {"positive": positive}
    try:
        return call(t)
    finally:
        guider.conds = original_conds


def wrap_sampler_sample(model, change):
    def wrap_call(executor, guider, *args):
        predict = guider.outer_predict_noise
        guider.outer_predict_noise = lambda x, t, **k: call_with_changed_conds(
            guider, change, t, lambda t: predict(x, t, **k)
        )
        return executor(guider, *args)

    model.add_wrapper_with_key("sampler_sample", "test", wrap_call)


def wrap_predict_noise(model, change):
    def wrap_call(executor, x, t, *args):
        return call_with_changed_conds(executor.class_obj, change, t, lambda t: executor(x, t, *args))

    model.add_wrapper_with_key("predict_noise", "test", wrap_call)


def wrap_calc_cond_batch(model, change):
    def wrap_call(executor, base, conds, x, t, options):
        positive, t = change_conds(change, conds[0], t)
        return executor(base, [positive, conds[1]], x, t, options)

    model.add_wrapper_with_key("calc_cond_batch", "test", wrap_call)


def set_calc_cond_batch_function(model, change):
    def compute_prediction(call):
        positive, t = change_conds(change, call["conds"][0], call["sigma"])
        return comfy.samplers.calc_cond_batch(call["model"], [positive, None], call["input"], t, call["model_options"])

    model.set_model_sampler_calc_cond_batch_function(compute_prediction)


def set_pre_cfg_function(model, change):
    def compute_prediction(call):
        positive, t = change_conds(change, call["conds"][0], call["sigma"])
        if change is CHANGES["nothing"]:
            return call["conds_out"]
        return comfy.samplers.calc_cond_batch(call["model"], [positive, None], call["input"], t, call["model_options"])

    model.set_model_sampler_pre_cfg_function(compute_prediction)


def set_post_cfg_function(model, change):
    def compute_prediction(call):
        positive, t = change_conds(change, call["cond"], call["sigma"])
        if change is CHANGES["nothing"]:
            return call["denoised"]
        return comfy.samplers.calc_cond_batch(call["model"], [positive], call["input"], t, call["model_options"])[0]

    model.set_model_sampler_post_cfg_function(compute_prediction)


def set_function_wrapper(model, change):
    def wrap_call(apply, call):
        text, t, kwargs = change_arguments(change, call["c"]["c_crossattn"], call["timestep"], call["c"])
        return apply(call["input"], t, **kwargs | {"c_crossattn": text})

    model.set_model_unet_function_wrapper(wrap_call)


def wrap_apply_model(model, change):
    def wrap_call(executor, x, t, concat, text, control, options, **kwargs):
        text, t, kwargs = change_arguments(change, text, t, kwargs)
        return executor(x, t, concat, text, control, options, **kwargs)

    model.add_wrapper_with_key("apply_model", "test", wrap_call)


def wrap_diffusion_model(model, change):
    """Add a wrapper that modifies its input tensors in place."""

    def wrap_call(executor, x, t, text, *args, **kwargs):
        references = next((value for value in (*args, *kwargs.values()) if isinstance(value, list)), [])
        new_text, new_references, t = change(text, references, t)
        for old, new in zip((text, *references), (new_text, *new_references), strict=True):
            old.copy_(new)
        return executor(x, t, text, *args, **kwargs)

    model.add_wrapper_with_key("diffusion_model", "test", wrap_call)


WRAPPER_INSTALLERS = [
    wrap_sampler_sample,
    wrap_predict_noise,
    wrap_calc_cond_batch,
    set_calc_cond_batch_function,
    set_pre_cfg_function,
    set_post_cfg_function,
    set_function_wrapper,
    wrap_apply_model,
    wrap_diffusion_model,
]


def build_wrapped_model(name, install_wrapper, change):
    install_wrapper(model := load_tiny_model(name).clone(), CHANGES[change])
    return model


@pytest.mark.parametrize("install_wrapper", WRAPPER_INSTALLERS)
@pytest.mark.parametrize(
    ("name", "change"), [(QWEN_21, "text"), (QWEN_21, "reference"), (Z_IMAGE, "text"), (EDIT, "timestep")]
)
def test_modified_input_matches_uncached_run(name, change, install_wrapper):
    """A one-step run has nothing cached from an earlier step. The cases cover what each family caches."""
    model = build_wrapped_model(name, install_wrapper, change)
    # Each run gets new conditioning: current ComfyUI passes it on without a copy, and one wrapper writes in place.
    actual = run_sampler(model, build_positive(name), sigmas=(1, 0.6, 0))
    halfway = run_sampler(model, build_positive(name), sigmas=(1, 0.6))
    RESULT_CACHE.clear()
    guider = comfy.samplers.CFGGuider(model)
    guider.set_conds(build_positive(name), build_positive(name))
    euler = comfy.samplers.sampler_object("euler")
    expected = guider.sample(torch.zeros_like(halfway), halfway, euler, torch.tensor([0.6, 0]), disable_pbar=True)
    assert compute_max_error(actual, expected) <= TOLERANCE
    assert (
        compute_max_error(actual, run_sampler(load_tiny_model(name), build_positive(name), sigmas=(1, 0.6, 0)))
        > 10 * TOLERANCE
    )


@pytest.mark.parametrize("name", [EDIT, QWEN_21, Z_IMAGE])
def test_noop_wrapper_adds_no_flops(name):
    def count_flops(model):
        with FlopCounterMode(display=False) as counter:
            run_sampler(model, build_positive(name))
        return counter.get_total_flops()

    count_flops(load_tiny_model(name))  # warm up the caches that persist between prompts
    assert {
        count_flops(build_wrapped_model(name, install_wrapper, "nothing")) for install_wrapper in WRAPPER_INSTALLERS
    } == {count_flops(load_tiny_model(name))}


@pytest.mark.parametrize("name", [EDIT, QWEN_21])
@pytest.mark.parametrize("form", ["additive", "boolean"])
def test_attention_patch_mask_is_applied(name, form):
    """The mask hides the last two text tokens from all others, so their values do not affect the output."""

    def add_mask(q, *_, **__):
        visible = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool)
        visible[:5, 5:7] = visible[7:, 5:7] = False
        return {"attn_mask": visible if form == "boolean" else visible.float().log()}

    base_model, text = load_tiny_model(name), create_noise(1, 7, 256)
    (model := base_model.clone()).set_model_patch(add_mask, "attn1_patch")
    prompts = [[text, {}]], [[torch.cat([text[:, :5], create_noise(1, 2, 256, seed=9)], dim=1), {}]]
    assert compute_max_error(*(run_sampler(model, cond) for cond in prompts)) <= TOLERANCE
    assert compute_max_error(*(run_sampler(base_model, cond) for cond in prompts)) > 10 * TOLERANCE
