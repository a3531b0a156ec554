"""The speed-ups that Parallel's planner predicts for some GPUs and links. Nothing is measured."""

from common import print_header, print_row

from comfyui_plumbline.parallel.planner import DeviceSpeed, StepWorkload, select_plan

# A step's work, at 1024x1024 unless labeled, and the speed of its linear layers relative to bf16.
MODELS = {
    "Z-Image bf16": (
        StepWorkload(token_count=4096, key_count=4096, width=3840, depth=32, itemsize=2, weight_bytes=12 * 10**9),
        1,
    ),
    "2.1 edit int8": (
        StepWorkload(token_count=4096, key_count=8192, width=4096, depth=32, itemsize=2, weight_bytes=7 * 10**9),
        4,
    ),
    "Edit-2511 fp8": (
        StepWorkload(token_count=8192, key_count=8192, width=3072, depth=60, itemsize=2, weight_bytes=20 * 10**9),
        1,
    ),
    "2.1 bf16, 2048x2048": (
        StepWorkload(token_count=16384, key_count=16384, width=4096, depth=32, itemsize=2, weight_bytes=14 * 10**9),
        1,
    ),
}
FAST, SLOW, X16, X8, X4, X1 = 165e12, 25e12, 24e9, 12e9, 6e9, 1.5e9
CASES = {  # each GPU's FLOP/s in bf16, the link's bytes per second, and the batch size
    "two fast, x16": ([FAST] * 2, X16, 1),
    "two fast, x8": ([FAST] * 2, X8, 1),
    "two fast, x4": ([FAST] * 2, X4, 1),
    "two slow, x4": ([SLOW] * 2, X4, 1),
    "a fast one and one of half its speed, x8": ([FAST, FAST / 2], X8, 1),
    "two fast, x1, CFG or a batch of two": ([FAST] * 2, X1, 2),
    "four fast, x8": ([FAST] * 4, X8, 1),
}


def predict_speedup(
    gpu_flops: list[float], bandwidth: float, batch_size: int, work: StepWorkload, linear_speed: float
) -> float:
    gpus = tuple(
        DeviceSpeed(
            linear_speed * flops,
            flops,
            chunk_overhead=64,
            peer_bandwidth=bandwidth,
            upload_bandwidth=bandwidth,
            weight_capacity=22e9,
        )
        for flops in gpu_flops
    )
    single, parallel = (
        select_plan("auto", used, work, batch_size, 1, comfyui_rank=0).seconds for used in (gpus[:1], gpus)
    )
    return single / parallel


if __name__ == "__main__":
    print_header("GPUs", *MODELS)
    for name, case in CASES.items():
        print_row(name, *(f"{predict_speedup(*case, *model):.2f}" for model in MODELS.values()))
