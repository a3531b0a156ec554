"""The Verify node."""

import logging

from comfy_api.latest import io

from ..comfy_compat.progress import create_progress_callback
from ..verify.checks import run_verify
from ..verify.report import Report
from .base import build_schema


class VerifyNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = "auto is every GPU. Or list them, as 0,1. With several, they are also compared with one."
        return build_schema(
            "PlumblineVerify",
            "Verify (Plumbline)",
            "Compares tiny models with the official pipelines on this machine, for a bug report.",
            ["self test", "diagnose", "check plumbline", "bug report"],
            inputs=[io.String.Input("devices", default="auto", tooltip=tooltip)],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, devices: str) -> float:
        return float("nan")  # equal to nothing, so that it runs each time that it is queued

    @classmethod
    def execute(cls, devices: str) -> io.NodeOutput:
        report = run_verify(devices, Report(on_progress=create_progress_callback()))
        logging.info("Plumbline Verify: %s", report)
        return io.NodeOutput(ui={"text": [str(report)]})
