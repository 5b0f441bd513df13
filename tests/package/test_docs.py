"""The manual's links lead somewhere, and its first example runs."""

import re
import sys

from tests import ROOT
from tests.package.test_install import run

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if str(page.relative_to(ROOT)) not in readme] == []


def test_the_first_op_of_the_manual_runs(tmp_path):
    page = (ROOT / "docs/writing-an-op.md").read_text()
    for name, text in re.findall(r"```\w+\n(?://|#) (scale\.\w+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(text)
    assert run(sys.executable, "scale.py", cwd=tmp_path) == "[0.0, 2.0, 4.0]\n"


def test_the_readmes_first_example_runs_as_printed(tmp_path):
    example = re.search(r"```python\n(.*?)```", PAGES[0].read_text(), re.DOTALL)[1]
    assert run(sys.executable, "-c", example, cwd=tmp_path) == "torch.Size([2, 8, 256, 64])\n"
