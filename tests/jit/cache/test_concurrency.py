"""Builds beside other processes and threads, and builds that are cut short."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from opbuild.jit.cache import pruning
from tests.jit.project import answer_of, is_running, script, wait_until

NO_LOCKS = "import fcntl; fcntl.flock = lambda *arguments: None"
REFUSED_LOCKS = """
import errno, fcntl
def refuse(*arguments): raise OSError(errno.ENOLCK, "No locks available")
fcntl.flock = refuse
"""


def stalled(project, **members):
    project.stall()
    process = project.start(**members)
    project.wait_for_stall()
    return process, psutil.Process(process.pid).children(recursive=True)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_stopped_build_leaves_no_compiler_and_does_not_block_the_next(project, how):
    handler = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    process, children = stalled(project, before=handler)
    assert any(child.name() == "ninja" for child in children)
    process.send_signal(how)
    process.communicate(timeout=60)
    wait_until(lambda: not any(map(is_running, children)), 30)
    assert not project.entries
    assert project.load() == 1


def test_eight_cold_loaders_compile_once(project):
    processes = [project.start() for _ in range(8)]
    assert [answer_of(process) for process in processes] == [1] * 8
    assert project.compiles == 1


def test_eight_threads_compile_once_and_share_the_module(project, monkeypatch):
    project.set_value(81)
    builder = project.builder(monkeypatch)
    with ThreadPoolExecutor(8) as pool:
        modules = list(pool.map(lambda _: type(builder)("answer").load(), range(8)))
    assert (len(set(modules)), modules[0].answer(), project.compiles) == (1, 81, 1)


def test_a_waiter_says_whom_it_waits_for(project):
    holder, _ = stalled(project)
    waiter = project.start()
    said = waiter.stderr.readline()
    project.resume()
    assert f"waiting for process {holder.pid} on {os.uname().nodename}" in said
    assert (answer_of(holder), answer_of(waiter), project.compiles) == (1, 1, 1)


def test_a_frozen_holder_does_not_block_for_ever(project):
    holder, _ = stalled(project)
    holder.send_signal(signal.SIGSTOP)
    try:
        assert project.load(before="from opbuild.jit.cache import locks; locks.PATIENCE_S = 1") == 1
    finally:
        holder.send_signal(signal.SIGCONT)
        project.resume()
    assert (answer_of(holder), len(project.entries)) == (1, 1)


@pytest.mark.parametrize("locks", [NO_LOCKS, REFUSED_LOCKS], ids=["idle", "refused"])
def test_results_are_right_where_locks_do_nothing(project, locks):
    first, _ = stalled(project, before=locks)
    others = [project.start(before=locks) for _ in range(3)]
    assert [answer_of(process) for process in others] == [1] * 3
    project.resume()
    assert answer_of(first) == 1
    assert project.compiles > 1
    assert len(project.entries) == 1


def test_clearing_the_cache_spares_a_build_under_way(project):
    process, _ = stalled(project)
    pruning.clear(project.cache)
    project.resume()
    assert (answer_of(process), project.compiles) == (1, 1)


def test_deleting_the_cache_during_a_build_costs_only_time(project):
    project.hook("before", f"rm -rf {project.cache}")
    assert (project.load(), project.compiles) == (1, 2)


def test_a_fork_neither_holds_up_a_build_nor_keeps_its_compiler_alive(project):
    # Another thread forks a long-lived worker whenever a tool is being started.
    forking = """
import os, subprocess, threading, time
def fork():
    if os.fork() == 0:
        os.close(1), os.close(2)
        while os.path.exists(os.environ["ALIVE"]): time.sleep(0.2)
        os._exit(0)
def start(*arguments, real=subprocess.Popen._execute_child):
    forker = threading.Thread(target=fork)
    forker.start()
    forker.join(0.1)
    return real(*arguments)
subprocess.Popen._execute_child = start
"""
    alive = script(project.folder / "alive", "")
    try:
        process, children = stalled(project, env={"ALIVE": alive}, before=forking)
        ninja = next(child for child in children if child.name() == "ninja")
        process.kill()
        process.communicate()
        wait_until(lambda: not is_running(ninja), 30)
    finally:
        alive.unlink()


def test_an_entry_pruned_between_finding_and_opening_is_built_again(project):
    assert project.load() == 1
    prune_once = """
from opbuild.jit.cache import pruning
from opbuild.jit.native import loader
def late(*arguments, real=loader.open_library):
    loader.open_library = real
    pruning.clear()
    return real(*arguments)
loader.open_library = late
"""
    assert (project.load(before=prune_once), project.compiles) == (1, 2)
