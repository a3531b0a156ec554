"""A remote node with two devices, on loopback. The tests share it, and the last ones suspend and kill it."""

import asyncio
import shutil
import socket
import ssl
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from threading import Event, Timer
from types import SimpleNamespace
from unittest.mock import Mock, patch

import comfy.model_management
import folder_paths
import psutil
import pytest
from comfy.model_management import InterruptProcessingException
from conftest import create_server

from comfy_server import get_free_endpoint
from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.parallel import residency
from comfyui_plumbline.parallel.multi_node import cluster, invitation, network
from comfyui_plumbline.parallel.multi_node.partition import NodeProfile
from comfyui_plumbline.parallel.multi_node.remote_node import RemoteNode, RequiredFiles
from comfyui_plumbline.parallel.planner import ProcessGroup
from comfyui_plumbline.parallel.proxy import parallelize_model
from comfyui_plumbline.parallel.workers.messages import RunStep
from comfyui_plumbline.parallel.workers.transfer import serialize_model
from comfyui_plumbline.sampling.tiling.attach import enable_tiling
from comfyui_plumbline.utils.messages import WARNING_PREFIX, capture_messages
from comfyui_plumbline.verify.reference_pipeline import ImageJob, compute_max_error, generate_random_image
from harness import gguf_pack
from harness.direct import attach_random_lora, create_latent, run_sampler
from harness.multi_node import CommandProcess, list_open_ports
from harness.server import ServerHarness
from harness.waiting import wait_until

TOLERANCE, QWEN21, REMOTE_LABEL = 1e-5, "qwen-image-2.1", "the CPU of"
EDIT_JOB = ImageJob(
    negative_prompt="blurry", cfg=3, steps=3, size=Size(160, 96), references=[generate_random_image(Size(160, 96))]
)


@pytest.fixture(scope="module")
def nodes(pipelines):
    local_directory = pipelines.root / "local"
    remote_directory = pipelines.root / "remote"
    file = pipelines.root / "invitation"
    address = get_free_endpoint()
    initial_ports = list_open_ports(psutil.Process())
    with (
        patch.object(folder_paths, "user_directory", str(local_directory / "user")),
        patch.object(cluster, "_BEGIN_TIMEOUT_SECONDS", 300),  # so that it takes part from the first step
        CommandProcess(local_directory, "invite", address, file).wait_for("can join") as invite,
        CommandProcess(remote_directory, "join", file, "--devices", "cpu,cpu") as join,
    ):
        shutil.copytree(
            pipelines.get_pipeline_directory(QWEN21) / "transformer",
            remote_directory / "models" / "diffusers" / "mine" / "renamed",
        )
        shutil.copytree(gguf_pack.PACK_DIRECTORY, remote_directory / "custom_nodes" / "any name")
        invite.wait_for("has joined")
        wait_until(residency.pool_manager.node_registry.list_nodes)
        yield SimpleNamespace(**locals())
    residency.release_pool()


@pytest.fixture
def model(pipelines, nodes):
    return pipelines.load_components(QWEN21).model


def parallelize_by_batch(model):
    """Force a batch split: a tiny model is too fast for `auto` to use a remote node."""
    return parallelize_model(model, "auto", "batch")


def sample_batch_of_two(model):
    return run_sampler(model, start=create_latent(model, batch=2), sigmas=(1, 0.7, 0.4, 0))


def compare_with_one_device(model, run=sample_batch_of_two):
    """Assert that the result matches one device's, and return the logged messages."""
    with capture_messages() as messages:
        actual = run(parallelize_by_batch(model))
    assert compute_max_error(actual, run(model)) <= TOLERANCE
    return "\n".join(messages)


def wait_until_prepared():
    wait_until(residency.pool_manager.node_registry.list_nodes()[0]._profile_future.done)


def compare_when_ready(model, run=sample_batch_of_two):
    """Compare with one device after the node is ready. No run waits for that, so the first runs without it."""
    if "is loading this model" in (messages := compare_with_one_device(model, run)):
        assert REMOTE_LABEL not in messages
        wait_until_prepared()
        return compare_with_one_device(model, run)
    return messages


@contextmanager
def inject_at_second_step(action):
    step = RemoteNode.submit_steps

    def submit_steps(node, steps):
        if spy.call_count == 2:
            action()
        return step(node, steps)

    with patch.object(RemoteNode, "submit_steps", autospec=True, side_effect=submit_steps) as spy:
        yield


def test_node_is_excluded_until_it_has_missing_file(pipelines, nodes, model):
    controlled, file = attach_random_lora(pipelines.apply_controlnet("2.1 Fun")), pipelines.get_controlnet("2.1 Fun")[1]
    run = lambda model: pipelines.sample_tensor(model, EDIT_JOB)  # noqa: E731
    (directory := nodes.remote_directory / "models" / "controlnet").mkdir()
    (directory / file.name).write_bytes(file.read_bytes()[:-4] + b"else")
    messages = compare_when_ready(controlled, run)
    assert f"next run. It lacks {file.name}. Copy" in messages and REMOTE_LABEL not in messages
    wait_until_prepared()
    shutil.copy(file, directory / "another name.safetensors")
    compare_with_one_device(controlled, run)
    wait_until_prepared()

    with patch.object(RemoteNode, "submit_steps", autospec=True, side_effect=RemoteNode.submit_steps) as spy:
        assert WARNING_PREFIX not in compare_with_one_device(controlled, run)
    sent = [item.inputs for call in spy.call_args_list for step in call.args[1] for item in step.passes]
    assert [inputs.condition is not None for inputs in sent] == [True, False, False]
    assert [inputs.controls[0].hint is not None for inputs in sent] == [True, False, False]
    assert all(step.group.ranks == (0, 1) for call in spy.call_args_list for step in call.args[1])


def test_batch_uses_remote_node_and_single_image_does_not(model):
    assert REMOTE_LABEL in compare_when_ready(model)
    assert "only with a batch, CFG or tiles" in compare_with_one_device(model, run_sampler)


def test_explicit_device_list_excludes_remote_nodes(model):
    with capture_messages() as messages:
        sample_batch_of_two(parallelize_model(model, "cpu", "batch"))
    assert messages == ["There is one device, cpu, so the model samples normally."]


def test_tiles_use_remote_node(pipelines, model):
    job = ImageJob(cfg=1, steps=2, size=Size(500, 96), references=[generate_random_image(Size(500, 96))])
    messages = compare_when_ready(enable_tiling(model, 112, 32), lambda model: pipelines.sample_tensor(model, job))
    assert f"Tiles are sampled side by side, on CPU 0, {REMOTE_LABEL}" in messages and WARNING_PREFIX not in messages


def test_lora_upload_is_asynchronous_and_skipped_on_strength_change(model):
    strong, upload_allowed, send = attach_random_lora(model), Event(), RemoteNode._send_patches
    with (
        patch.object(cluster, "_BEGIN_TIMEOUT_SECONDS", 0),
        patch.object(RemoteNode, "_send_patches", lambda *arguments: upload_allowed.wait() and send(*arguments)),
    ):
        messages = compare_with_one_device(strong)
        upload_allowed.set()
    assert "will be used once they are loaded" in messages and REMOTE_LABEL not in messages
    assert REMOTE_LABEL in compare_with_one_device(strong)
    weak = strong.clone()
    weak.patches = {key: [(0.002, *rest) for _, *rest in patches] for key, patches in strong.patches.items()}
    with patch.object(RemoteNode, "_call_rpc", autospec=True, side_effect=RemoteNode._call_rpc) as spy:
        assert REMOTE_LABEL in compare_with_one_device(weak)
    assert "plumbline_store" not in {call.args[1] for call in spy.call_args_list}


def test_remote_node_loads_gguf_model(pipelines, nodes):
    expected_weights = gguf_pack.write_gguf(
        pipelines.get_pipeline_directory("z-image"), path := pipelines.root / "z.gguf"
    )
    (directory := nodes.remote_directory / "models" / "unet").mkdir()
    shutil.copy(path, directory / "renamed.gguf")
    model = gguf_pack.load_and_patch(path, expected_weights, "z-image")
    model.patches = attach_random_lora(pipelines.load_components("z-image").model).patches
    assert REMOTE_LABEL in compare_when_ready(model)


def test_modified_remote_file_is_rejected(nodes, model):
    assert REMOTE_LABEL in compare_when_ready(model)
    next((nodes.remote_directory / "models").rglob("diffusion_pytorch_model*")).touch()
    assert "Its renamed has changed" in (messages := compare_with_one_device(model)) and REMOTE_LABEL not in messages


def test_node_with_version_mismatch_is_excluded(model):
    (joined_node,) = residency.pool_manager.node_registry.list_nodes()
    node = RemoteNode("PC", joined_node._call, "another version")
    required_files = RequiredFiles(serialize_model(model), {})
    with capture_messages() as messages:
        wait_until(
            lambda: (
                node.request_profile(required_files) or "another version of Plumbline. Update both" in "".join(messages)
            )
        )
    assert node.request_profile(required_files) is None


def test_takeover_by_second_client_preserves_result(model):
    assert REMOTE_LABEL in compare_when_ready(model)
    (joined_node,) = residency.pool_manager.node_registry.list_nodes()
    other = RemoteNode("PC", joined_node._call, joined_node._version)
    with inject_at_second_step(
        lambda: wait_until(lambda: other.request_profile(RequiredFiles(serialize_model(model), {})))
    ):
        assert "Another ComfyUI is using it" in compare_with_one_device(model)


def test_comfyui_server_discovers_node_and_splits_batch(nodes, pipelines):
    (nodes.local_directory / "models" / "diffusers").mkdir()
    (nodes.local_directory / "models" / "diffusers" / QWEN21).symlink_to(pipelines.get_pipeline_directory(QWEN21))
    with create_server(nodes.local_directory, [], fake_gpu=False) as client:
        harness, jobs = ServerHarness(client), (replace(EDIT_JOB, cfg=1, batch_size=2, seed=seed) for seed in count())

        def run_on_both_nodes():
            result = harness.run_job(
                QWEN21,
                job := next(jobs),
                patch=lambda graph, model: graph.PlumblineParallel(model=model, split="batch"),
            )
            return REMOTE_LABEL in result.get_messages("PlumblineSampler") and (result, job)

        result, job = wait_until(run_on_both_nodes)
        assert compute_max_error(result.latent, harness.run_job(QWEN21, job).latent) <= TOLERANCE
        process = psutil.Process(client.process.pid)
        assert list_open_ports(process, *process.children(recursive=True)) == {client.url.removeprefix("http://")}
    residency.pool_manager.node_registry.list_nodes()[0].invalidate_state()  # the server took it over


def test_only_two_ports_listen_and_both_require_valid_credentials(nodes, tmp_path):
    (worker_address,) = list_open_ports(*nodes.join.process_tree)
    assert list_open_ports(*nodes.invite.process_tree) == {nodes.address} and worker_address.startswith("127.0.0.1:")
    assert (
        list_open_ports(psutil.Process(), *(psutil.Process(w.popen.pid) for w in residency.pool_manager.pool.workers))
        == nodes.initial_ports
    )

    def is_accepted(address, credentials):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if credentials:
            (tmp_path / "keys").write_text(credentials.key + credentials.certificate)
            context.load_cert_chain(tmp_path / "keys")
        try:
            with context.wrap_socket(socket.create_connection(address.split(":"), 60)) as connection:
                return bool(connection.recv(1))
        except (ssl.SSLError, ConnectionError):
            return False

    local, remote = invitation.load_stored_credentials(invitation.get_store_path(nodes.local_directory / "user"))
    invitation.create_invitation(nodes.address, tmp_path / "another", tmp_path / "store")
    candidates = None, invitation.read_invitation(tmp_path / "another"), remote, local
    assert [is_accepted(nodes.address, credentials) for credentials in candidates] == [False, False, True, True]
    assert [is_accepted(worker_address, credentials) for credentials in candidates] == [False, False, False, True]


def test_remote_node_is_reused_after_cancel(model):
    assert REMOTE_LABEL in compare_when_ready(model)
    with (
        inject_at_second_step(comfy.model_management.interrupt_current_processing),
        pytest.raises(InterruptProcessingException),
    ):
        sample_batch_of_two(parallelize_by_batch(model))
    messages = compare_with_one_device(model)
    assert REMOTE_LABEL in messages and WARNING_PREFIX not in messages


def test_cancel_does_not_wait_for_unresponsive_node(model):
    def never_reply(*_):
        Timer(0.5, comfy.model_management.interrupt_current_processing).start()
        return Future()

    with (
        patch.object(RemoteNode, "submit_steps", never_reply),
        capture_messages() as messages,
        pytest.raises(InterruptProcessingException),
    ):
        sample_batch_of_two(parallelize_by_batch(model))
    assert WARNING_PREFIX not in "".join(messages)


def test_remote_step_timeout_falls_back_to_local_devices(model):
    assert REMOTE_LABEL in compare_when_ready(model)
    with (
        patch.object(RemoteNode, "submit_steps", lambda *_: Future()),
        patch.object(cluster, "REMOTE_STEP_TIMEOUT_SECONDS", 0.5),
    ):
        assert "The step timed out" in compare_with_one_device(model)


@pytest.mark.parametrize(("remote_seconds", "excluded"), [([9, 9], True), ([9, 1, 9], False), ([1.9, 1.9], False)])
def test_node_is_excluded_after_two_consecutive_slow_steps(remote_seconds, excluded):
    """Uses a fake clock, on which one batch element takes one second locally."""
    clock, node = SimpleNamespace(now=0), Mock()
    local_cluster = cluster.Cluster(("cpu",), (), "auto", 0, {node: NodeProfile(("cpu",), (), 0, 1)}, 0)
    local_cluster.pool = Mock(run_steps=lambda _: setattr(clock, "now", clock.now + 1) or [])
    steps = [RunStep(ProcessGroup((rank,), (1,)), [Mock(inputs=Mock(x=[0]))], {}) for rank in (0, 1)]
    for seconds in remote_seconds:
        (reply := Future()).set_result([])
        reply.result = lambda arrival=clock.now + seconds: setattr(clock, "now", arrival) or []
        node.submit_steps.return_value = reply
        with patch.object(cluster, "time", SimpleNamespace(monotonic=lambda: clock.now)):
            assert local_cluster.run_steps(steps) == []
    assert local_cluster.members[0].excluded == excluded


def test_suspended_node_preserves_result_and_rejoins(nodes, model):
    assert REMOTE_LABEL in compare_when_ready(model)
    try:
        with inject_at_second_step(nodes.join.process.suspend):
            assert "was lost, so its work is computed on the other devices" in compare_with_one_device(model)
        nodes.invite.wait_for("has left")
        wait_until(lambda: not residency.pool_manager.node_registry.list_nodes())
    finally:
        nodes.join.process.resume()
    wait_until(residency.pool_manager.node_registry.list_nodes)
    assert REMOTE_LABEL in compare_when_ready(model)


def test_killed_node_preserves_result_and_leaves_no_orphans(nodes, model):
    assert REMOTE_LABEL in compare_when_ready(model)
    workers = nodes.join.process_tree[1:]
    with inject_at_second_step(nodes.join.process.kill):
        assert "was lost" in compare_with_one_device(model)
    assert len(workers) >= 2
    wait_until(lambda: not any(item.is_running() and item.status() != psutil.STATUS_ZOMBIE for item in workers), 30)


def test_withdrawn_invitation_is_rejected(nodes, model, tmp_path):
    CommandProcess(nodes.local_directory, "withdraw").wait_for("is withdrawn").process.wait()
    assert nodes.invite.wait_for("was withdrawn").process.wait() == 0
    assert not residency.pool_manager.node_registry.list_nodes()
    with CommandProcess(nodes.local_directory, "invite", nodes.address, tmp_path / "new").wait_for(
        "can join"
    ) as second_invite:
        with pytest.raises(ValueError, match="was withdrawn"):
            asyncio.run(asyncio.wait_for(network.run_worker(invitation.read_invitation(nodes.file), {}, print), 60))
        assert "has joined" not in second_invite.output
