"""The conformance kit: checks that an accelerator behaves as the interface says.

Run it with ``opbuild check NAME``, from Python with `run_checks`, or under pytest::

    from opbuild.testing import AcceleratorConformance

    class TestMyDevice(AcceleratorConformance):
        accelerator = "mydevice"
"""

from typing import TYPE_CHECKING

from opbuild._lazy import lazy_names

if TYPE_CHECKING:
    from opbuild.testing.pytest_suite import AcceleratorConformance as AcceleratorConformance
    from opbuild.testing.runner import Result as Result
    from opbuild.testing.runner import check_names as check_names
    from opbuild.testing.runner import run_checks as run_checks

_NAMES = {
    "AcceleratorConformance": "opbuild.testing.pytest_suite",
    "Result": "opbuild.testing.runner",
    "check_names": "opbuild.testing.runner",
    "run_checks": "opbuild.testing.runner",
}

if not TYPE_CHECKING:
    __all__ = sorted(_NAMES)
    __getattr__, __dir__ = lazy_names(__name__, _NAMES)
