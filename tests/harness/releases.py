"""Which ComfyUI release the tests run on, and a marker for tests of features that 0.30 lacks."""

import pytest
from comfyui_version import __version__
from packaging.version import Version

IS_CURRENT = Version(__version__) >= Version("0.50")


def requires_current(feature):
    """Skip the test on releases before 0.50, naming the missing `feature`."""
    return pytest.mark.skipif(not IS_CURRENT, reason=f"ComfyUI {__version__} has no {feature}")
