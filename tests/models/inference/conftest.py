from tests.ops.workspace.conftest import _fresh_state, cpu, workspace  # noqa: F401
