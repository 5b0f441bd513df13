"""Rules about the source as a whole."""

import ast
import graphlib
import re

import grimp
import pytest

from tests import ROOT

FOLDERS = ("opbuild", "accelerators", "builders", "ops")
SOURCES = sorted({path.resolve() for name in FOLDERS for path in (ROOT / name).rglob("*.py")})


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions count. Those for the type checker alone do not."""
    graph = grimp.build_graph("opbuild", exclude_type_checking_imports=True, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert "opbuild.ops.library" in imports["opbuild.ops.attention.front"]
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" <- ".join(error.args[1]))


def private_torch_names(text):
    names = []
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Attribute):
            names.append(ast.unparse(node))
        elif isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return {name for name in names if re.fullmatch(r"(torch|dist|nn|F)(\.\w+)*\._[^_]\w*.*", name)}


def test_private_names_of_torch_stand_in_one_module():
    sample = "from torch._dynamo import a\nimport torch.utils._b\ntorch.cuda._c(torch.__version__)"
    assert private_torch_names(sample) == {"torch._dynamo.a", "torch.utils._b", "torch.cuda._c"}
    found = {
        str(path.relative_to(ROOT)): names
        for path in SOURCES
        if path.name != "_torch.py" and (names := private_torch_names(path.read_text()))
    }
    assert found == {}
