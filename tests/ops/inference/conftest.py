from tests.ops.workspace.conftest import _fresh_state, portable, workspace  # noqa: F401
