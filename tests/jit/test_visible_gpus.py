"""Which GPUs are targets, against a driver that numbers them unlike NVML."""

import os
import subprocess

import pytest
import torch

from opbuild.cuda import devices
from opbuild.jit import targets

DRIVER = """
#include <stdlib.h>
static const int capabilities[][2] = {{9, 0}, {6, 1}};
static const char* visible() { return getenv("CUDA_VISIBLE_DEVICES"); }
extern "C" {
int cuInit(unsigned) { return 0; }
int cuDeviceGetCount(int* count) { *count = visible()[1] ? 2 : 1; return 0; }
int cuDeviceGet(int* device, int index) { *device = visible()[2 * index] - '0'; return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = capabilities[device][attribute - 75];
  return 0;
}
}
"""


def test_a_hidden_display_card_is_no_target(tmp_path, monkeypatch):
    command = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}")
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(devices, "installed", lambda: (("GPU-aa", (6, 1)), ("GPU-bb", (9, 0))))
    monkeypatch.setattr(devices, "_ask_child", devices._ask_child.__wrapped__)
    for visible, archs in {"0": "9.0", "1": "6.1", "1,0": "6.1 9.0", "GPU-b": "9.0"}.items():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert targets.default_archs() == tuple(archs.split())


@pytest.mark.gpu
def test_the_child_sees_what_torch_sees():
    count = torch.cuda.device_count()
    assert devices.as_cuda_sees_them() == [*map(torch.cuda.get_device_capability, range(count))]
