"""Two hosts, as network namespaces joined by a veth pair. Each one's name resolves to loopback."""

import contextlib
import os
import socket
import subprocess
import sys
from datetime import timedelta

import pytest
import torch.distributed as dist

import opbuild
from opbuild import deepcompile as dc
from opbuild.deepcompile.sharding.side_channel import in_nccl_order
from tests import ROOT, tools
from tests.deepcompile.models import Net, adam, assert_same_weights, pair, seeded, train_both

ADDRESSES = ("198.51.100.1", "198.51.100.2")
PATIENCE = timedelta(seconds=300)


@pytest.fixture
def hosts():
    program = tools.program("ip", "iproute2")

    def ip(words, check=True):
        return subprocess.run([program, *words.split()], check=check).returncode

    names = [f"opbuild-test-{os.getpid()}-{number}" for number in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            tools.require(ip(f"netns add {name}", check=False) == 0, "root, to make namespaces")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield [[program, "netns", "exec", name, "unshare", "--uts"] for name in names]


def like_nccl(store, rank, world, timeout):
    """A back end that finds the network by itself, and is not called gloo."""
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(interface="wire")]
    options._timeout = timeout
    return dist.ProcessGroupGloo(store, rank, world, options)


def host(rank, folder):
    socket.sethostname("localhost")
    opbuild.set_accelerator("cpu")
    dist.Backend.register_backend("like_nccl", like_nccl, devices=["cpu"])
    master = ADDRESSES[0] if rank else "localhost"  # what the master's name resolves to on each
    for backend, meeting in [
        ("like_nccl", f"tcp://{master}:29500"),
        ("like_nccl", f"file://{folder}/store"),
        ("gloo", f"tcp://{master}:29501"),
    ]:
        os.environ["GLOO_SOCKET_IFNAME"] = "wire"
        dist.init_process_group(backend, meeting, PATIENCE, 2, rank)
        del os.environ["GLOO_SOCKET_IFNAME"]
        sharded, plain = pair(seeded(Net, depth=1), timeout=PATIENCE)
        train_both(sharded, plain, None, adam)
        dc.save_checkpoint(f"{folder}/run", sharded)
        resumed = dc.shard(Net(depth=1), timeout=PATIENCE)
        dc.load_checkpoint(f"{folder}/run", resumed)
        assert_same_weights(resumed, plain)
        print("trained over", backend, flush=True)
        dist.barrier()
        dist.destroy_process_group()


def test_two_hosts_train_together(hosts, tmp_path):
    dc.get_deepcompile_handle()
    code = f"import sys, {__name__} as test; test.host(int(sys.argv[1]), sys.argv[2])"
    env = {name: value for name, value in os.environ.items() if "SOCKET_IFNAME" not in name}
    logs = [tmp_path / f"{rank}.log" for rank in range(2)]
    with contextlib.ExitStack() as stack:
        processes = []
        for rank, (enter, log) in enumerate(zip(hosts, logs, strict=True)):
            command = [*enter, sys.executable, "-c", code, str(rank), tmp_path]
            file = stack.enter_context(log.open("w"))
            process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=file, stderr=file)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        codes = [process.wait() for process in processes]
    said = "\n".join(log.read_text() for log in logs)
    assert codes == [0, 0] and said.count("trained over") == 6, said


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ("", "ib0 eth1 eth10 docker0 lo"),
        ("eth1", "eth1 eth10"),
        ("=eth1,ib0", "eth1 ib0"),
        ("^docker,lo", "eth1 eth10 ib0"),
        ("^=eth1,lo", "docker0 eth10 ib0"),
    ],
)
def test_interfaces_are_chosen_as_nccl_chooses_them(wanted, expected):
    assert in_nccl_order(["lo", "docker0", "eth1", "eth10", "ib0"], wanted) == expected.split()
