"""The interface's defaults, on the host and over another device module."""

import mmap
import threading
from types import SimpleNamespace

import pytest
import torch

from opbuild import Accelerator, host_limits
from opbuild.accelerators.cpu import CpuAccelerator
from opbuild.errors import InputError, UnsupportedError
from tests.jit.project import script


class Sparse(Accelerator):
    """A device whose torch module offers very little."""

    name = device_type = "xpu"

    def device_module(self):
        return SimpleNamespace(
            is_available=lambda: True,
            current_device=lambda: 1,
            mem_get_info=lambda index=1: (10 + index, 100),
        )


def test_defaults_follow_the_device_module():
    sparse = Sparse()
    assert sparse.is_available()
    assert (sparse.current_device_name(), sparse.device_name()) == ("xpu:1", "xpu")
    assert (sparse.available_memory(), sparse.available_memory(0)) == (11, 10)
    assert sparse.supported_dtypes() == [torch.float32, torch.float16]
    assert sparse.communication_backend_name() == "xccl"
    assert not sparse.is_synchronized_device()


def test_what_the_device_module_lacks_is_unsupported_by_name():
    assert not Sparse().supports("memory_counters")
    with pytest.raises(UnsupportedError, match=r"(?s)'memory_allocated'.*Sparse"):
        Sparse().memory_allocated()
    with pytest.raises(InputError, match="graphs"):
        Sparse().supports("graph")


def test_graphs_are_refused_where_a_replay_would_do_nothing():
    cpu = CpuAccelerator()
    for call in (
        cpu.create_graph,
        lambda: cpu.capture_to_graph(None),
        lambda: cpu.replay_graph(None),
    ):
        with pytest.raises(UnsupportedError, match="eagerly"):
            call()


def test_an_unknown_compile_backend_lists_the_valid_ones():
    with pytest.raises(ValueError, match=r"'inducter'.*inductor"):
        CpuAccelerator().set_compile_backend("inducter")


def test_the_hosts_peak_sees_memory_that_came_and_went_unobserved():
    cpu = CpuAccelerator()
    cpu.empty_cache()
    cpu.reset_peak_memory_stats()
    before = cpu.memory_allocated()
    with open("/proc/self/status") as status:
        marks = [int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM")]
    if not marks or marks[0] > before + (16 << 20):
        pytest.skip("this kernel cannot reset its high-water mark")
    torch.ones(64 << 20, dtype=torch.uint8)
    assert cpu.max_memory_allocated() - before > 48 << 20


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        ({"memory.max": "1000", "memory.current": "700", "memory.stat": "inactive_file 200"},
         (500, 1000)),
        ({"memory/memory.limit_in_bytes": "1000", "memory/memory.usage_in_bytes": "1200"},
         (0, 1000)),
    ],
)  # fmt: skip
def test_host_memory_stays_within_a_containers_limit(tmp_path, files, wanted):
    script(tmp_path / "proc/meminfo", "MemTotal:  64 kB\nMemAvailable:  32 kB\n")
    script(tmp_path / "proc/self/cgroup", "4:memory:/\n0::/\n")
    assert host_limits.memory(tmp_path) == (32768, 65536)
    for name, text in files.items():
        script(tmp_path / "sys/fs/cgroup" / name, text)
    assert host_limits.memory(tmp_path) == wanted


def test_pinning_aligns_any_layout_and_refuses_nonsense():
    cpu, values = CpuAccelerator(), torch.randn(9, 7)[1:, 1:].t()
    pinned = cpu.pin_memory(values, align_bytes=0)
    assert pinned.data_ptr() % mmap.PAGESIZE == 0
    assert pinned.equal(values)
    with pytest.raises(InputError, match="power of two"):
        cpu.pin_memory(values, 48)
    with pytest.raises(InputError, match="meta"):
        cpu.pin_memory(values.to("meta"))


def test_a_host_stream_is_current_in_one_thread_only():
    cpu, seen = CpuAccelerator(), []
    with cpu.stream(cpu.Stream()):
        other = threading.Thread(target=lambda: seen.append(cpu.current_stream()))
        other.start()
        other.join()
    assert seen == [cpu.default_stream()]


def test_host_events_measure_time_once_recorded():
    start, end = (CpuAccelerator().Event(enable_timing=True) for _ in range(2))
    start.record()
    with pytest.raises(InputError, match="record"):
        start.elapsed_time(end)
    end.record()
    assert start.elapsed_time(end) > 0


def test_host_ranges_show_in_the_profiler():
    cpu = CpuAccelerator()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        cpu.range_push("step")
        torch.ones(2).sum()
        cpu.range_pop()
    (step,) = (event for event in profile.events() if event.name == "step")
    assert "aten::sum" in [child.name for child in step.cpu_children]
