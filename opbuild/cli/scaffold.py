"""Writing a new project's files from templates."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from string import Template

from opbuild.errors import InputError


def write_project(
    target: Path, templates: Path, files: Mapping[str, str], names: Mapping[str, str]
) -> None:
    """Make the folder `target`. `files` maps each path in it to a file in `templates`."""
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InputError(f"{target} already exists. Move it away, or choose another --dir.")
        # Written beside the target and renamed, so that a failure leaves no half of a project.
        target.parent.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(dir=target.parent, prefix=".opbuild-"))
        try:
            for path, template in files.items():
                file = staging / target.name / Template(path).substitute(names)
                file.parent.mkdir(parents=True, exist_ok=True)
                text = (templates / template).read_text(encoding="utf-8")
                file.write_text(Template(text).substitute(names), encoding="utf-8")
            (staging / target.name).rename(target)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error}. Choose another --dir.") from error
