"""Model patches, transformer options and latents that Tiles and Parallel must compute correctly or decline."""

from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch
from comfy.sd import load_lora_for_models
from comfy_extras import nodes_model_patch
from node_helpers import conditioning_set_values

from comfyui_plumbline.conditioning.regions import attach_region
from comfyui_plumbline.core.geometry import LatentGeometry
from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.core.tiling import TileGrid, TilingConfig
from comfyui_plumbline.loading.regional_lora import RegionalLoraFile
from comfyui_plumbline.models.qwen_image21.variants import FAMILY
from comfyui_plumbline.parallel import remote_model as remote
from comfyui_plumbline.parallel.proxy import parallelize_model
from comfyui_plumbline.parallel.workers.pool import WorkerPool
from comfyui_plumbline.sampling.sample import run_sampling
from comfyui_plumbline.sampling.tiling.attach import enable_tiling
from comfyui_plumbline.utils.messages import WARNING_PREFIX, capture_messages
from comfyui_plumbline.verify.reference_pipeline import ImageJob, compute_max_error
from harness import files
from harness.direct import create_conditioning, create_latent, create_noise, run_sampler
from harness.releases import requires_current

TOLERANCE = 1e-5
CONCURRENT_TILES = "Tiles are sampled side by side"

pytestmark = pytest.mark.usefixtures("isolated_workers")


@pytest.fixture
def model(pipelines):
    return pipelines.load_components("qwen-image-2.1").model.clone()


def attach_tiles(model):
    return enable_tiling(model, 112, 32)


def compare_with_one_device(model, run, split):
    """Assert that two workers give the single-device result. Return the messages and the count of worker steps."""
    with (
        capture_messages() as messages,
        patch.object(WorkerPool, "run_steps", autospec=True, side_effect=WorkerPool.run_steps) as step,
    ):
        actual = run(parallelize_model(model, "cpu,cpu", split))
    assert compute_max_error(actual, run(model)) <= TOLERANCE
    return "\n".join(messages), step.call_count


@pytest.mark.parametrize("lora_sides", [["right"], ["left", "right"]], ids=" and ".join)
def test_masked_regions_keep_their_loras_in_parallel_tiles(pipelines, model, tmp_path, lora_sides):
    """Set Mask removes a conditioning from the tiles that it misses, so concurrent tiles have different regions."""
    model, size = attach_tiles(model), Size(288, 96)
    positive, negative, latent = pipelines.encode_job(model, ImageJob(size=size))
    layer_name, combined = "transformer_blocks.0.attn.to_out.0", []
    width = model.model.diffusion_model.get_submodule(layer_name).in_features
    for seed, (side, columns) in enumerate({"left": slice(0, 144), "right": slice(144, None)}.items()):
        mask, path = torch.zeros(1, size.height, size.width), tmp_path / f"{side}.safetensors"
        mask[..., columns] = 1
        factors = {"lora_A": create_noise(2, width, seed=seed), "lora_B": create_noise(width, 2, seed=seed + 2)}
        files.save_tensors(
            {f"diffusion_model.{layer_name}.{name}.weight": 0.3 * x for name, x in factors.items()}, path
        )
        regional = attach_region(positive, side, mask, lora=RegionalLoraFile(path, 1) if side in lora_sides else None)
        combined += conditioning_set_values(regional, {"mask": mask, "mask_strength": 1.0})
    messages, _ = compare_with_one_device(
        model, lambda model: run_sampling(model, combined, negative, latent, 0, 2, 1)["samples"], "batch"
    )
    assert CONCURRENT_TILES in messages


def test_parallel_tiles_load_the_additional_models_of_every_tile(model):
    """ComfyUI finds ControlNets in the conditionings, and the first tile has only the left one."""
    left_mask = torch.zeros(1, 6, 18)
    left_mask[..., :9] = 1
    positive = create_conditioning(mask=left_mask, side="left") + create_conditioning(mask=1 - left_mask, side="right")
    with patch.object(remote, "get_auxiliary_models", wraps=remote.get_auxiliary_models) as find_models:
        run_sampler(
            parallelize_model(attach_tiles(model), "cpu,cpu", "batch"), positive, start=create_latent(model, 6, 18)
        )
    _, conds = find_models.call_args_list[0].args
    assert [cond["side"] for cond in conds["positive"]] == ["left", "right"]


def add_diffsynth_patch(model, control, image):
    model.set_model_double_block_patch(nodes_model_patch.DiffSynthCnetPatch(control, Mock(), image, 1))


def add_z_image_patch(model, control, image):
    vae = SimpleNamespace(encode=lambda _: create_noise(1, 16, 4, 4))
    model.set_model_noise_refiner_patch(nodes_model_patch.ZImageControlPatch(control, vae, image, 1))


def add_qwen21_fun_patch(model, control, image):
    nodes_model_patch.QwenImage21FunControlPatch(control, Mock(), image, 1).register(model)


def add_uni3c_patch(model, control, image):
    model.set_model_double_block_patch(nodes_model_patch.WanUni3CCnetPatch(control, image, Mock(), None, 1, 1, 0))


def add_uso_patch(model, control, image):
    model.set_model_post_input_patch(nodes_model_patch.UsoStyleProjectorPatch(control, image))


@pytest.mark.parametrize(
    "add_patch",
    [
        add_diffsynth_patch,
        add_z_image_patch,
        add_uso_patch,
        pytest.param(add_qwen21_fun_patch, marks=requires_current("Qwen-Image 2.1 Fun ControlNet")),
        pytest.param(add_uni3c_patch, marks=requires_current("Uni3C ControlNet")),
    ],
)
def test_tiles_refuse_builtin_patches_with_an_image(model, add_patch):
    control = Mock(model=Mock(additional_in_dim=0, control_blocks=[None, None]))
    add_patch(model, control, torch.zeros(1, 32, 32, 3))
    with pytest.raises(ValueError, match=r"every tile.*with Plumbline ControlNet"):
        run_sampler(attach_tiles(model), start=create_latent(model, 6, 18))


def test_tiles_accept_block_replacement_without_an_image(model):
    model, start = attach_tiles(model), create_latent(model, 6, 18)
    expected = run_sampler(model, start=start)
    model.set_model_patch_replace(lambda args, extra: extra["original_block"](args), "dit", "single_block", 0)
    assert compute_max_error(run_sampler(model, start=start), expected) <= TOLERANCE


@pytest.mark.parametrize("axes", [(True, True), (False, True), (True, False)])
def test_tiles_refuse_seamless_tiling(model, axes):
    model.model_options["transformer_options"]["seamless_tiling"] = axes
    with pytest.raises(ValueError, match=r"Seamless Tiling.*Remove.*tile_size"):
        run_sampler(attach_tiles(model), start=create_latent(model, 6, 18))


@requires_current("Seamless Tiling")
def test_seamless_tiling_applies_within_one_tile(model):
    start = create_latent(model, 6, 6)
    plain = run_sampler(model, start=start)
    model.model_options["transformer_options"]["seamless_tiling"] = (True, True)
    actual = run_sampler(attach_tiles(model), start=start)
    assert torch.equal(actual, run_sampler(model, start=start)) and not torch.equal(actual, plain)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        pytest.param("seamless_tiling", (True, True), "Seamless Tiling", marks=requires_current("Seamless Tiling")),
        ("rope_options", {"scale_x": torch.tensor(2.0)}, "the transformer option 'rope_options'"),
        ("rope_options", {"scale_x": 2.0, "owner": object()}, "the transformer option 'rope_options'"),
    ],
)
def test_parallel_stays_on_one_device_for_unsupported_option(pipelines, name, value, cause):
    model = pipelines.load_components("z-image").model.clone()
    model.model_options["transformer_options"][name] = value
    messages, step_count = compare_with_one_device(model, run_sampler, "sequence")
    assert f"{WARNING_PREFIX}Sampling on one device" in messages and cause in messages
    assert step_count == 0


def test_parallel_stays_on_one_device_for_option_added_during_sampling(model):
    def add_option(apply_model, call):
        if call["timestep"][0] < 1:
            call["c"]["transformer_options"]["qwen_image21_cache"] = {"device": "off", "owner": object()}
        return apply_model(call["input"], call["timestep"], **call["c"])

    model.set_model_unet_function_wrapper(add_option)
    messages, step_count = compare_with_one_device(model, run_sampler, "sequence")
    assert "the transformer option 'qwen_image21_cache'" in messages and step_count == 1


def test_parallel_accepts_disabled_and_unread_options(model):
    model.model_options["transformer_options"] |= {"seamless_tiling": None, "custom_state": object()}
    messages, step_count = compare_with_one_device(model, run_sampler, "sequence")
    assert "one device" not in messages and step_count == 2


@requires_current("joint targets")
@pytest.mark.parametrize("split", ["sequence", "cfg", "batch"])
def test_joint_targets_and_their_embeddings_reach_workers(model, split):
    start = create_noise(1 + (split == "batch"), 64, 2, 6, 8)
    for seed in range(2):  # the second embedding table must replace the workers' first
        lora = {"diffusion_model.target_embeddings.config": create_noise(2, 64, seed=seed)}
        patched = load_lora_for_models(model, None, lora, 1, 0)[0]
        messages, step_count = compare_with_one_device(
            patched, lambda model: run_sampler(model, cfg=3, start=start), split
        )
        assert "one device" not in messages and step_count == 2


@requires_current("joint targets")
def test_joint_targets_are_sampled_together_in_each_tile(model):
    """The first tile overlaps no finished one, so outside the overlap it equals a run on its own crop."""
    start = create_noise(1, 64, 2, 6, 18)
    first_tile = TileGrid(LatentGeometry.from_output_size(FAMILY, Size(288, 96)), TilingConfig(112, 32)).waves[0][0]
    actual = run_sampler(attach_tiles(model), start=start)
    expected = run_sampler(model, start=first_tile.crop_tensor(start).contiguous())
    assert actual.shape == start.shape
    assert compute_max_error(actual[..., :4], expected[..., :4]) <= TOLERANCE
    messages, _ = compare_with_one_device(attach_tiles(model), lambda model: run_sampler(model, start=start), "batch")
    assert CONCURRENT_TILES in messages
