"""Which NVRTC is chosen, among made-up installations."""

import pytest

from opbuild.errors import ToolchainError
from opbuild.jit.nvrtc import installs

PLACES = {
    "13.0": ("site/nvidia/cu13/lib", "site/nvidia/cu13/include"),
    "12.8": ("site/nvidia/cuda_nvrtc/lib", "site/nvidia/cuda_runtime/include"),
    "12.6": ("toolkit/lib64", "toolkit/include"),
    "12.1": ("conda/lib", "conda/include"),
}


@pytest.fixture
def choose(tmp_path, monkeypatch):
    def choose(installed, torch, driver):
        for version in installed.split():
            libraries, headers = (tmp_path / folder for folder in PLACES[version])
            for file in (
                libraries / f"libnvrtc.so.{version[:2]}",
                libraries / f"libnvrtc-builtins.so.{version}",
                headers / "cuda_fp16.h",
            ):
                file.parent.mkdir(parents=True, exist_ok=True)
                file.touch()
        with monkeypatch.context() as patch:
            patch.setattr("sys.path", [str(tmp_path / "site")])
            patch.setattr("sys.prefix", str(tmp_path / "conda"))
            patch.setattr(installs, "SYSTEM_FOLDERS", ())
            patch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
            patch.delenv("CONDA_PREFIX", raising=False)
            patch.setattr(installs.torch_install, "cuda_version", lambda: torch)
            patch.setattr(installs.driver, "version", lambda: driver)
            return installs.find_nvrtc().version

    return choose


@pytest.mark.parametrize(
    ("installed", "torch", "driver", "chosen"),
    [
        ("13.0 12.8 12.6", (12, 6), (13, 0), (12, 6)),
        ("13.0 12.8 12.6", (12, 9), (13, 0), (12, 8)),
        ("13.0 12.8", (13, 0), (13, 0), (13, 0)),
        ("12.6", (13, 0), (13, 0), (12, 6)),
        ("13.0 12.6", None, (12, 4), (12, 6)),
        ("13.0 12.6", None, None, (13, 0)),
    ],
)
def test_the_nearest_to_torch_that_the_driver_runs_wins(choose, installed, torch, driver, chosen):
    assert choose(installed, torch, driver) == chosen


def test_the_error_says_why_each_was_passed_over(choose):
    with pytest.raises(ToolchainError, match=r"(?s)too new for the driver.*older than.*==12\.8"):
        choose("13.0 12.1", (12, 8), (12, 8))
