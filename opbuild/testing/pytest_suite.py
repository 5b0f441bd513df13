"""The kit as pytest tests."""

from __future__ import annotations

import pytest

from opbuild.plugin.accelerator import Accelerator
from opbuild.testing.runner import check_names, resolve, run_checks

__all__ = ["AcceleratorConformance"]


class AcceleratorConformance:
    """Subclass it as ``Test...`` and set `accelerator`: each check becomes a test.

    The tests skip, with the back end's own reason, on a machine without the device.
    """

    accelerator: Accelerator | str | None = None
    """An installed accelerator's name, or an instance."""

    @pytest.mark.parametrize("check", check_names())
    def test_conforms(self, check: str) -> None:
        """Run one check."""
        if self.accelerator is None:
            pytest.fail(f"Set {type(self).__name__}.accelerator to a name or an instance.")
        subject = resolve(self.accelerator)
        if not subject.is_available():
            pytest.skip(f"'{subject.name}' is not available: {subject.unavailable_reason()}")
        (result,) = run_checks(subject, [check])
        if result.status == "skipped":
            pytest.skip(f"'{subject.name}': {result.detail}")
        if result.status == "failed":
            raise AssertionError(str(result)) from result.error
