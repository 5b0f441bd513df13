"""A fork or Ctrl-C, at any moment of a build."""

import contextlib
import os
import signal
import sys
import threading

import pytest

from opbuild.jit import job_slots, pool, process
from opbuild.jit.cache import locks, store
from tests.jit.project import wait_until

# Another thread makes the process's first build. The fork comes while it is inside an import.
FORK_DURING_AN_IMPORT = """
import faulthandler, os, threading, time
inside = threading.Event()
class Slow:
    def find_spec(name, path, target=None):
        if name == os.environ["SLOW"] and not inside.is_set():
            inside.set()
            spec = sys.meta_path[-2].find_spec(name, path)
            run = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (time.sleep(0.3), run(module))
            return spec
import importlib.machinery
sys.meta_path[:] = [Slow, *sys.meta_path, importlib.machinery.PathFinder, Slow]
def load():
    members = {"sources": lambda self: described["sources"]}
    return type("Builder", (opbuild.OpBuilder,), members)("answer").load().answer()
# Once the imports are done, the thread lingers in the midst of starting a tool.
def pipe(real=os.pipe):
    ends = real()
    time.sleep(0.03)
    return ends
os.pipe = pipe
threading.Thread(target=load).start()
assert inside.wait(60)
if not (pid := os.fork()):
    faulthandler.dump_traceback_later(100, exit=True)
    os._exit(load())
print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
sys.exit()
"""


@pytest.mark.parametrize("module", ["opbuild.jit.engine", "filelock", "opbuild.jit.process"])
def test_a_child_forked_during_another_threads_first_build_loads(project, module):
    project.set_value(7)
    assert project.load({"SLOW": module}, before=FORK_DURING_AN_IMPORT) == 7


@contextlib.contextmanager
def interrupted(module, step):
    """Raise KeyboardInterrupt at the step-th line that runs in a module. Yields whether it did."""
    seen = []

    def trace(frame, event, _):
        if frame.f_code.co_filename != module.__file__:
            return None
        if event == "line":
            seen.append(frame.f_lineno)
            # Python checks for no signal between the body of a `with` and its exit.
            if len(seen) == step and seen.count(frame.f_lineno) == 1:
                raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield seen
    finally:
        sys.settrace(before)


@pytest.mark.timeout(120)
def test_ctrl_c_never_costs_a_job_slot(monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "1")

    def build(_=None):
        with job_slots.reserve(3, 1) as granted:
            return granted

    for step in range(1, 40):
        with interrupted(job_slots, step) as lines:
            build()
        assert pool.run_all(build, [1, 2]) == [1, 1]
    assert len(lines) < step, "some lines were never interrupted"


def test_ctrl_c_while_taking_a_lock_leaves_no_holder_that_seems_alive(tmp_path):
    store.prepare(tmp_path)
    threads = threading.active_count()
    for step in range(1, 40):
        with interrupted(locks, step), locks.build_lock(tmp_path, "name", "label"):
            sys.settrace(None)
        wait_until(lambda: threading.active_count() <= threads, 20)


def test_a_tool_that_ctrl_c_stopped_is_not_reported_as_a_failed_build(tmp_path):
    def run(script):
        return process.run(["sh", "-c", script], tmp_path, os.environ)

    def stop():
        wait_until((tmp_path / "running").exists)
        process.stop_all()

    assert run("echo no; exit 3") == (3, "no\n")
    assert run("kill -KILL $$")[0] == -signal.SIGKILL
    threading.Thread(target=stop).start()
    with pytest.raises(KeyboardInterrupt):
        run("touch running; exec sleep 60")
