"""Run the ranks of a process group as threads over real shared memory, for tests that need no worker process."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch
from comfy.patcher_extension import WrappersMP

from comfyui_plumbline.model_patches.session import SESSION_KEY, start_run
from comfyui_plumbline.models.common.runtime import CachePolicy
from comfyui_plumbline.parallel.runtime import RankResources, RankRuntime, WorkerProgress
from comfyui_plumbline.parallel.transport import shared_memory

CPU = torch.device("cpu")


def map_concurrently(function, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(torch.inference_mode()(function), items))


@cache
def get_rank_resources(world_size):
    with tempfile.TemporaryDirectory() as directory:
        listeners = [
            shared_memory.create_listener(Path(directory), rank, world_size, b"key") for rank in range(world_size)
        ]
        addresses = [listener.address for listener in listeners]
        transports = map_concurrently(
            lambda rank: shared_memory.connect_transport(listeners[rank], addresses, rank, b"key", CPU),
            range(world_size),
        )
    return [RankResources(transport, CPU, WorkerProgress()) for transport in transports]


def attach_process_group(model, process_group):
    """Return a clone of `model` whose forward passes run on `process_group`.

    The ranks share one module, so nothing is cached between prompts.
    """

    def wrap_sampling(executor, *args, **kwargs):
        runs, session = {}, executor.class_obj.model_options["transformer_options"][SESSION_KEY]

        def run_rank(resources, inputs, options):
            if resources not in runs:
                run = start_run(session.job, executor.class_obj.model_patcher, options)
                runs[resources] = replace(run, cache_policy=CachePolicy(run.cache_policy.across_steps))
            runtime = RankRuntime.from_run(runs[resources], dict(options), resources, process_group)
            return runtime.run.runner.prepare_forward(inputs, runtime)()

        def forward(inputs, options):
            first, *others = map_concurrently(
                lambda rank: run_rank(rank, inputs, options), get_rank_resources(len(process_group.ranks))
            )
            assert all(torch.equal(first, other) for other in others)
            return first

        with patch.object(session, "remote_forward", forward):
            return executor(*args, **kwargs)

    model = model.clone()
    model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, "process group", wrap_sampling)
    return model
