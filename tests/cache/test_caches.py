"""The result cache avoids recomputation, never returns stale entries, and releases its memory."""

import gc
import random
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache

import comfy.ldm.modules.attention
import comfy.model_management
import pytest
import torch

from comfyui_plumbline.cache.digest import hash_tensors
from comfyui_plumbline.cache.store import RESULT_CACHE, CacheNamespace, ResultCache
from comfyui_plumbline.comfy_compat import memory
from comfyui_plumbline.conditioning import encoders
from comfyui_plumbline.conditioning import images as image_utils
from comfyui_plumbline.conditioning.encode import encode_conditioning
from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.loading.lora import load_lora
from comfyui_plumbline.loading.pipeline import load_pipeline
from comfyui_plumbline.lora.weight_adapters import attach_clip_lora, build_builtin_delta
from comfyui_plumbline.model_patches.attach import get_sampling_config
from comfyui_plumbline.models.qwen_image21 import transformer as qwen21_transformer
from comfyui_plumbline.parallel import residency
from comfyui_plumbline.parallel.proxy import parallelize_model
from comfyui_plumbline.parallel.workers.messages import FreeMemory
from comfyui_plumbline.sampling.sample import run_sampling
from comfyui_plumbline.utils.messages import capture_messages
from comfyui_plumbline.verify.reference_pipeline import compute_max_error
from harness.loras import create_lora_factors, save_lora
from harness.server import create_image

QWEN_21, EDIT = "qwen-image-2.1", "qwen-image-edit-2511"


@dataclass(frozen=True)
class EditRequest:
    prompt: str = "make it night"
    references: tuple[tuple[int, int], ...] = ((1, 0), (2, 0), (3, 0))  # (seed, changed pixel count)
    size: Size = Size(64, 64)  # noqa: RUF009
    seed: int = 0
    cfg: float = 1
    batch_size: int = 1

    def build_images(self):
        images = [image_utils.to_image_tensor(create_image(64, 64, seed)) for seed, _ in self.references]
        for image, (_, changed_pixel_count) in zip(images, self.references, strict=True):
            image[0, 20, :changed_pixel_count] = (image[0, 20, :changed_pixel_count] + 0.5) % 1
        return dict(enumerate(images, start=1))

    def encode_inputs(self, pipeline, clip=None):
        variant, clip = get_sampling_config(pipeline.model).variant, clip or pipeline.clip
        return encode_conditioning(
            variant, clip, pipeline.vae, self.prompt, "", self.size, self.batch_size, self.build_images()
        )

    def sample_latent(self, pipeline, model=None, clip=None, sigmas=(1, 0.5, 0)):
        steps = {"sigmas": torch.tensor(sigmas), "true_cfg_scale": self.cfg}
        return run_sampling(model or pipeline.model, *self.encode_inputs(pipeline, clip), self.seed, **steps)["samples"]


@pytest.fixture(scope="module")
def get_pipeline(server):
    return cache(lambda name, dtype="fp32": load_pipeline(server.get_pipeline_directory(name), dtype))


@pytest.fixture(autouse=True)
def empty_cache():
    RESULT_CACHE.clear()


@pytest.fixture
def pop_call_counts(monkeypatch):
    """A function that returns the call counts since its previous call, and resets them."""
    counts = Counter()

    def count_calls(module, name, get_label):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: counts.update([get_label(*args)]) or function(*args))

    count_calls(image_utils, "hash_tensors", lambda *_: "hashed")
    count_calls(image_utils, "resize_and_pad", lambda *_: "resized")
    count_calls(encoders, "to_image_tensor", lambda *_: "vae")
    count_calls(encoders, "encode_vision_tokens", lambda *_: "vision")
    count_calls(encoders, "encode_segment", lambda *args: "encoder, image" if args[4] else "encoder, text")
    count_calls(
        qwen21_transformer,
        "splice_references",
        lambda text, refs, *__: f"prefix, {'image' if refs else 'text'} x{len(text)}",
    )

    def pop_counts():
        snapshot = dict(counts)
        counts.clear()
        return snapshot

    return pop_counts


def test_references_are_computed_once_and_new_prompt_recomputes_only_text(get_pipeline, pop_call_counts):
    pipeline, first = get_pipeline(QWEN_21), EditRequest(cfg=3, batch_size=2)
    first.sample_latent(pipeline)
    once_each = dict.fromkeys(["hashed", "resized", "vae", "vision", "encoder, image", "prefix, image x1"], 3)
    assert pop_call_counts() == once_each | {"encoder, text": 2, "prefix, text x1": 2}
    replace(first, prompt="make it rain, and let the wind blow").sample_latent(pipeline)
    assert pop_call_counts() == {"hashed": 3, "encoder, text": 1, "prefix, text x1": 1}
    replace(first, seed=1, batch_size=1).sample_latent(pipeline)
    assert pop_call_counts() == {"hashed": 3}


def test_references_before_changed_reference_stay_cached(get_pipeline, pop_call_counts):
    pipeline = get_pipeline(QWEN_21)
    EditRequest().sample_latent(pipeline), pop_call_counts()
    EditRequest(references=((1, 0), (2, 1), (3, 0))).sample_latent(pipeline)
    counts = pop_call_counts()
    assert (counts["vae"], counts["vision"], counts["encoder, image"], counts["prefix, image x1"]) == (1, 1, 2, 2)


@pytest.mark.parametrize("name", ["qwen-image-edit", "qwen-image-edit-2509", EDIT])
def test_new_prompt_reuses_edit_encoder_image_states(get_pipeline, pop_call_counts, name):
    pipeline, first = get_pipeline(name), EditRequest(references=((1, 0),))
    first.encode_inputs(pipeline), pop_call_counts()
    states = replace(first, prompt="add a hat").encode_inputs(pipeline)[0][0][0]
    assert pop_call_counts() == {"hashed": 1, "encoder, text": 1}
    RESULT_CACHE.clear()
    assert torch.equal(states, replace(first, prompt="add a hat").encode_inputs(pipeline)[0][0][0])


def test_builtin_encode_node_reuses_cached_images(get_pipeline, pop_call_counts):
    clip, images = get_pipeline(QWEN_21).clip, list(EditRequest().build_images().values())
    clip.encode_from_tokens_scheduled(clip.tokenize("make it night", images=images)), pop_call_counts()
    clip.encode_from_tokens_scheduled(clip.tokenize("add a hat", images=images))
    assert pop_call_counts() == {"hashed": 3, "encoder, text": 1}


def test_bf16_cache_hit_is_bitwise_equal_to_miss(get_pipeline):
    pipeline = get_pipeline(QWEN_21, "bf16")
    last = EditRequest("a longer prompt than the first", ((1, 0), (2, 0), (4, 0)), cfg=3)
    EditRequest().sample_latent(pipeline)
    warm = last.sample_latent(pipeline)
    RESULT_CACHE.clear()
    assert torch.equal(warm, last.sample_latent(pipeline))


def test_batch_elements_with_different_references_do_not_share_kv_cache(get_pipeline):
    pipeline = get_pipeline(QWEN_21)
    edits = [EditRequest(batch_size=2), EditRequest(references=((1, 0), (5, 0), (3, 0)), batch_size=2)]
    (first, negative, latent), (second, _, _) = (edit.encode_inputs(pipeline) for edit in edits)
    latents = zip(first[0][1]["reference_latents"], second[0][1]["reference_latents"], strict=True)
    conditioning = [
        [torch.cat([first[0][0], second[0][0]]), first[0][1] | {"reference_latents": list(map(torch.cat, latents))}]
    ]
    mixed = run_sampling(pipeline.model, conditioning, negative, latent, 0, sigmas=torch.tensor([1, 0.5, 0]))["samples"]
    assert all(
        compute_max_error(mixed[batch_index], edit.sample_latent(pipeline)[batch_index]) <= 1e-5
        for batch_index, edit in enumerate(edits)
    )


def build_clip_lora(clip, seed=0):
    key, weight = next(
        (k, w) for k, w in clip.cond_stage_model.state_dict().items() if k.endswith("0.mlp.up_proj.weight")
    )
    generator, (rows, columns) = torch.Generator().manual_seed(seed), weight.shape
    up, down = (0.2 * torch.randn(shape, generator=generator) for shape in ((rows, 2), (2, columns)))
    return {key: build_builtin_delta({"lora_up.weight": up, "lora_down.weight": down})}


def merge_clip_lora(clip, deltas, strength):
    """Patch a clone of `clip` as the built-in LoRA loader does."""
    clip = clip.clone()
    clip.add_patches(deltas, strength)
    return clip


def test_workers_cache_references_and_recompute_after_one_evicts(get_pipeline, isolated_workers):
    pipeline = get_pipeline(QWEN_21)
    model = parallelize_model(pipeline.model, "cpu,cpu", "sequence")

    def sample_in_parallel(prompt):
        return EditRequest(prompt).sample_latent(pipeline, model, sigmas=(1, 0)), max(
            sent for *_, sent in residency.pool_manager.pool.step_statistics
        )

    (_, first), (warm, second) = sample_in_parallel("make it night"), sample_in_parallel("make it rain")
    residency.pool_manager.pool.broadcast_request(FreeMemory([1e30, 0]))
    recomputed, third = sample_in_parallel("make it rain")
    assert second < first / 2 < third
    assert torch.equal(warm, recomputed)


def test_warm_cache_matches_cold_cache_over_100_random_changes(server, get_pipeline, isolated_workers):
    files = [save_lora(server, f"cached-{seed}", create_lora_factors(server, QWEN_21, seed=seed)) for seed in (1, 2)]
    choices = {
        "name": [QWEN_21, "qwen-image-2.1-turbo"],
        "lora": [None, *files],
        "strength": [1, 0.5],
        "patch_clip": [None, attach_clip_lora, merge_clip_lora],
        "devices": [None, "cpu,cpu"],
    }

    @cache
    def build_pipeline(name, lora, strength, patch_clip, devices):
        pipeline = get_pipeline(name)
        model = (
            load_lora(pipeline.model, server.models_directory / "loras" / lora, strength) if lora else pipeline.model
        )
        clip = patch_clip(pipeline.clip, build_clip_lora(pipeline.clip), strength) if patch_clip else pipeline.clip
        return pipeline, parallelize_model(model, devices, "cfg") if devices else model, clip

    def choose_change(edit):
        index, references = rng.randrange(len(edit.references)), list(edit.references)
        return rng.choice(
            [
                {"prompt": " ".join(rng.choices(["red", "fox", "night", "rain"], k=rng.randint(1, 3)))},
                {"seed": edit.seed + 1},
                {
                    "references": (
                        *references[:index],
                        (references[index][0], 1 - references[index][1]),
                        *references[index + 1 :],
                    )
                },
                {"references": tuple(rng.sample(references, len(references)))},
                {
                    "size": rng.choice(
                        [size for size in (Size(64, 64), Size(96, 64), Size(64, 96)) if size != edit.size]
                    )
                },
                {"cfg": 4 - edit.cfg},
            ]
        )

    rng, edit, setup, results = random.Random(0), EditRequest(), {key: values[0] for key, values in choices.items()}, []
    for _ in range(100):
        if rng.random() < 0.35:
            key = rng.choice(list(choices))
            setup = setup | {key: rng.choice([value for value in choices[key] if value != setup[key]])}
        else:
            edit = replace(edit, **choose_change(edit))
        results.append((edit, setup, edit.sample_latent(*build_pipeline(**setup))))
    assert all({setup[key] for _, setup, _ in results} == set(values) for key, values in choices.items())
    for edit, setup, warm in results:
        RESULT_CACHE.clear()
        assert compute_max_error(warm, edit.sample_latent(*build_pipeline(**setup | {"devices": None}))) <= 1e-5, (
            edit,
            setup,
        )


def add_attention_override(model, state):
    def override(attention, q, *args, **kwargs):
        return attention(q * state[0], *args, **kwargs)

    model.model_options["transformer_options"]["optimized_attention_override"] = override


def replace_layer_forward(model, state):
    layer = model.get_model_object("diffusion_model.img_in")
    model.add_object_patch("diffusion_model.img_in.forward", lambda x: state[0] * type(layer).forward(layer, x))


def add_weight_wrapper(model, state):
    model.add_weight_wrapper("diffusion_model.img_in.weight", lambda weight: weight * state[0])


@pytest.mark.parametrize("patch", [add_attention_override, replace_layer_forward, add_weight_wrapper])
def test_third_party_patch_disables_kv_cache_reuse(server, pop_call_counts, patch):
    pipeline, state, edit = load_pipeline(server.get_pipeline_directory(QWEN_21), "fp32"), [2.0], EditRequest(cfg=3)
    patch(model := pipeline.model.clone(), state)
    before = edit.sample_latent(pipeline, model)
    state[0], _ = 0.5, pop_call_counts()
    with capture_messages() as messages:
        after = edit.sample_latent(pipeline, model)
    assert pop_call_counts()["prefix, image x1"] == 3  # the two CFG branches still share the KV cache
    assert any("computed again for each image" in line for line in messages)
    RESULT_CACHE.clear()
    assert torch.equal(after, edit.sample_latent(pipeline, model))
    assert compute_max_error(before, after) > 1e-3


def test_attention_backend_is_part_of_cache_key(get_pipeline, pop_call_counts, monkeypatch):
    pipeline, backends = get_pipeline(QWEN_21), comfy.ldm.modules.attention
    EditRequest().sample_latent(pipeline), pop_call_counts()
    monkeypatch.setattr(backends, "optimized_attention", backends.attention_basic)
    EditRequest().sample_latent(pipeline), EditRequest(seed=1).sample_latent(pipeline)
    assert pop_call_counts()["prefix, image x1"] == 3


def test_clip_with_replaced_layer_is_not_cached(server):
    pipeline, state = load_pipeline(server.get_pipeline_directory(QWEN_21), "fp32"), [2.0]
    clip, path = pipeline.clip.clone(), next(iter(build_clip_lora(pipeline.clip))).removesuffix(".weight")
    layer = clip.patcher.get_model_object(path)
    clip.patcher.add_object_patch(f"{path}.forward", lambda x: state[0] * type(layer).forward(layer, x))
    unpatched, doubled = (EditRequest().encode_inputs(pipeline, encoder)[0][0][0] for encoder in (pipeline.clip, clip))
    state[0] = 1.0
    assert torch.equal(EditRequest().encode_inputs(pipeline, clip)[0][0][0], unpatched)
    assert compute_max_error(doubled, unpatched) > 1e-3


def test_inplace_mutation_of_outputs_does_not_corrupt_cache(get_pipeline):
    pipeline, edit = get_pipeline(QWEN_21), EditRequest()
    expected, ((states, extras),) = edit.sample_latent(pipeline), edit.encode_inputs(pipeline)[0]
    states.zero_(), extras["reference_latents"][0].zero_()
    assert torch.equal(edit.sample_latent(pipeline), expected)


def test_memory_is_constant_over_200_edits_and_free_memory_clears_cache(get_pipeline):
    pipeline, usage = get_pipeline(QWEN_21), []
    for index in range(200):
        EditRequest(f"edit {index:03}", ((index, 0),), Size(32, 32)).sample_latent(pipeline, sigmas=(1, 0))
        if index % 100 == 99:
            gc.collect()
            usage.append(
                (RESULT_CACHE.get_cached_bytes(), sum(type(value) is torch.Tensor for value in gc.get_objects()))
            )
    assert usage[0] == usage[1]
    assert usage[0][0] > 0
    comfy.model_management.unload_all_models()
    assert RESULT_CACHE.get_cached_bytes() == 0


def test_kv_cache_is_evicted_first_under_ram_pressure(get_pipeline, pop_call_counts, monkeypatch):
    pipeline, edit = get_pipeline(QWEN_21), EditRequest(size=Size(192, 192))
    expected, cached_bytes = edit.sample_latent(pipeline), RESULT_CACHE.get_cached_bytes()
    budget = 0.9 * cached_bytes
    monkeypatch.setattr(comfy.model_management, "get_total_memory", lambda _: 8 * cached_bytes)
    # Simulate another process that takes the RAM.
    monkeypatch.setattr(memory, "get_available_ram", lambda: budget - RESULT_CACHE.get_cached_bytes())
    comfy.model_management.free_memory(1e15, torch.device("cpu"))  # as before any model is loaded
    assert 0 < RESULT_CACHE.get_cached_bytes() <= budget
    pop_call_counts()
    assert torch.equal(edit.sample_latent(pipeline), expected)
    assert pop_call_counts().items() >= {"prefix, image x1": 1}.items()
    assert RESULT_CACHE.get_cached_bytes() <= budget


def test_entries_are_removed_when_model_is_garbage_collected(server):
    EditRequest().sample_latent(load_pipeline(server.get_pipeline_directory(QWEN_21), "fp32"))
    gc.collect()
    assert RESULT_CACHE.get_cached_bytes() == 0


def test_least_recently_used_entry_is_evicted_first():
    result_cache, namespace, module, computed = ResultCache(), CacheNamespace("letters", 2), torch.nn.Identity(), []
    for letter in "abacab":
        result_cache.get_or_compute(
            namespace, module, letter, lambda letter=letter: computed.append(letter) or torch.zeros(100)
        )
    assert ("".join(computed), result_cache.get_cached_bytes()) == ("abcb", 800)


def test_tensor_hash_depends_on_bits_shape_and_dtype_but_not_strides():
    rng, image = random.Random(0), torch.rand(1500, 1000, 3)
    others = [image.view(1000, 1500, 3), image.view(torch.int32), image[:0], image[:, :, 0]]
    for _ in range(4):
        others.append(image.clone())
        others[-1].view(-1).view(torch.int32)[rng.randrange(image.numel())] ^= 1
    assert len({hash_tensors(tensor) for tensor in [image, *others]}) == 1 + len(others)
    assert (
        hash_tensors(image.movedim(2, 0).contiguous().movedim(0, 2))
        == hash_tensors(image)
        != hash_tensors(image, prefix=b"earlier")
    )
