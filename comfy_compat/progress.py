"""Progress reporting and cancellation for the executing node."""

from collections.abc import Callable

import comfy.model_management
import comfy.utils


def create_progress_callback() -> Callable[[int, int], None]:
    """Return `report_progress(done, total)`, which raises InterruptProcessingException after the user cancels."""
    bar = comfy.utils.ProgressBar(1)

    def report_progress(done: int, total: int) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        bar.update_absolute(done, max(total, 1))

    return report_progress
