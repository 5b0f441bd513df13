"""Installing opbuild leaves a working torch as it is. pip resolves against empty stand-ins."""

import json
import subprocess
import sys
import venv
import zipfile

import importlib_metadata
import pytest
from packaging.requirements import Requirement

EXTRAS = "".join(f"Provides-Extra: {name}\n" for name in ["nvcc", "cudart", "cccl", "crt", "nvvm"])
NEWEST = {"torch": "9.0", "cuda-toolkit": "13.0.2", "triton": "9.0"}


def wheel(folder, name, version, requires=()):
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{EXTRAS}"
    metadata += "Provides-Extra: cuda\n" + "".join(f"Requires-Dist: {r}\n" for r in requires)
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as file:
        file.writestr(f"{stem}.dist-info/METADATA", metadata)
        file.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        file.writestr(f"{stem}.dist-info/RECORD", "")


@pytest.mark.parametrize(
    ("wanted", "pins"),
    [
        ("opbuild[cuda]", {"cuda-toolkit": "12.8.1", "triton": "3.6.0"}),
        ("opbuild", {"triton-rocm": "3.6.0"}),
    ],
)
def test_installing_changes_nothing_that_torch_brought(tmp_path, wanted, pins):
    ours = [r for r in importlib_metadata.requires("opbuild") if Requirement(r).name in NEWEST]
    wheel(tmp_path, "opbuild", "1", ours)
    for version, needs in (("2.11.0", pins), ("9.0", {"cuda-toolkit": "13.0.2", "triton": "9.0"})):
        wheel(tmp_path, "torch", version, [f"{name}=={pin}" for name, pin in needs.items()])
        for name, pin in needs.items():
            wheel(tmp_path, name, pin)
    venv.create(tmp_path / "env", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--isolated", "--python", tmp_path / "env/bin/python"]
    pip += ["install", "-q", "--no-index", "--find-links", tmp_path]
    environment = {"PIP_CONFIG_FILE": "/dev/null"}
    subprocess.run([*pip, "torch==2.11.0"], check=True, env=environment)
    report = subprocess.check_output([*pip, "--dry-run", "--report=-", wanted], env=environment)
    assert [item["metadata"]["name"] for item in json.loads(report)["install"]] == ["opbuild"]
