"""A private site-packages, and a process that has not yet chosen an accelerator."""

import importlib
import sys
import textwrap

import pytest

from opbuild.plugin import entry_points, selection


class Site:
    """A folder on sys.path into which tests put distributions, as an installer would."""

    def __init__(self, root):
        self.root = root

    def install(self, distribution, files, accelerators=(), builders=()):
        for path, text in files.items():
            (self.root / path).parent.mkdir(parents=True, exist_ok=True)
            (self.root / path).write_text(textwrap.dedent(text))
        info = self.root / f"{distribution.replace('-', '_')}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0")
        lines = ["[opbuild.accelerators]", *accelerators, "[opbuild.builders]", *builders]
        (info / "entry_points.txt").write_text("\n".join(lines))
        self.refresh()

    def accelerator(self, name, body="", priority=-1, files=None, before=""):
        """Install `vendor-NAME`, whose package `vendor_NAME` has a host accelerator."""
        source = (
            f"import opbuild\n{before}\nclass Device(opbuild.Accelerator):\n"
            f"    name, device_type, priority = {name!r}, 'cpu', {priority}\n"
            + textwrap.indent(textwrap.dedent(body), "    ")
        )
        files = {f"vendor_{name}/__init__.py": source, **(files or {})}
        self.install(f"vendor-{name}", files, [f"{name} = vendor_{name}:Device"])

    def refresh(self):
        # Folder listings are cached by modification time, which is too coarse for a test.
        importlib.invalidate_caches()
        entry_points.importlib_metadata.MetadataPathFinder.invalidate_caches()


@pytest.fixture
def unchosen(monkeypatch):
    for variable in ("OPBUILD_ACCELERATOR", "DS_ACCELERATOR"):
        monkeypatch.delenv(variable, raising=False)
    for table in ("_process", "_by_device_type", "_instances"):
        monkeypatch.setattr(selection, table, {})
    monkeypatch.setattr(entry_points, "_said", set())


@pytest.fixture
def site(tmp_path, monkeypatch, unchosen):
    """Plugins for this test alone, on a machine that seems to have no GPU."""
    root = tmp_path / "site"
    root.mkdir()
    monkeypatch.syspath_prepend(root)
    monkeypatch.setattr("opbuild.accelerators.cuda._obstacle", lambda: "hidden by the test")
    yield Site(root)
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(root)):
            del sys.modules[name]
