"""The Parallel node, for multi-GPU sampling."""

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..parallel.planner import SPLITS
from ..parallel.proxy import parallelize_model
from ..parallel.transport.base import TRANSPORTS
from .base import MODEL_INPUT, build_schema, run_with_messages

_DEVICES = io.String.Input(
    "devices",
    default="auto",
    tooltip="auto is every GPU, and every machine that has joined. Or list GPUs, as 0,1; cpu,cpu is for tests.",
)


class ParallelNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        split = (
            "auto picks the fastest plan, and leaves out a device that would not help. The others use every device: "
            "sequence divides each image, cfg separates prompt and negative first, and batch the images first."
        )
        transport = "How the devices exchange data. shared_memory works everywhere; distributed is NCCL, or else gloo."
        return build_schema(
            "PlumblineParallel",
            "Parallel (Plumbline)",
            "Samples one image on several GPUs, with the result of one.",
            ["multi gpu", "sequence parallel", "ulysses", "cfg parallel", "distributed", "second machine"],
            inputs=[
                MODEL_INPUT,
                _DEVICES,
                io.Combo.Input("split", list(SPLITS), tooltip=split),
                io.Combo.Input("transport", list(TRANSPORTS), default="auto", optional=True, tooltip=transport),
            ],
            outputs=[io.Model.Output(tooltip="The model, for Plumbline Sampler or any built-in sampler.")],
        )

    @classmethod
    def execute(cls, model: ModelPatcher, devices: str, split: str, transport: str = "auto") -> io.NodeOutput:
        return run_with_messages(lambda: parallelize_model(model, devices, split, transport))
