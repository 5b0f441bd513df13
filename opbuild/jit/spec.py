"""What a build is, and what a compiler must do to share the cache."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import FrozenInstanceError, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opbuild.jit.compiler_output import Compiled

__all__ = ["BuildSpec", "Compiler"]


# Each method that a dataclass generates is compiled at import, which every warm load waits for.
@dataclass(init=False, repr=False, eq=False)
class BuildSpec:
    """One build, fully described. Paths are absolute; only what they hold reaches the key."""

    name: str
    sources: tuple[Path, ...] = ()
    include_paths: tuple[Path, ...] = ()
    cxx_args: tuple[str, ...] = ()
    nvcc_args: tuple[str, ...] = ()
    ldflags: tuple[str, ...] = ()
    defines: tuple[tuple[str, str], ...] = ()
    """The variant, as sorted (name, value) pairs."""
    cuda_archs: tuple[str, ...] = ()
    """GPU targets such as "8.0" or "9.0a+PTX". Empty for anything but a CUDA build."""
    links_torch: bool = False
    module_name: str = ""
    """The Python module that the library defines, where something will import it by name."""

    def __init__(
        self,
        name: str,
        sources: tuple[Path, ...] = (),
        include_paths: tuple[Path, ...] = (),
        cxx_args: tuple[str, ...] = (),
        nvcc_args: tuple[str, ...] = (),
        ldflags: tuple[str, ...] = (),
        defines: tuple[tuple[str, str], ...] = (),
        cuda_archs: tuple[str, ...] = (),
        links_torch: bool = False,
        module_name: str = "",
    ) -> None:
        given = locals()
        vars(self).update({field: given[field] for field in BuildSpec.__dataclass_fields__})

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(f"cannot assign to field {name!r}")

    def __delattr__(self, name: str) -> None:
        raise FrozenInstanceError(f"cannot delete field {name!r}")

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((self.name, self.sources, self.defines, self.cuda_archs))

    @property
    def identifier(self) -> str:
        """The name as a C identifier, which is also safe as a file name."""
        word = "".join(c if c.isascii() and c.isalnum() else "_" for c in self.name[:64])
        return word if word[:1].isalpha() else f"op_{word}"

    @property
    def label(self) -> str:
        """The name and the variant, for messages."""
        variant = ", ".join(f"{name}={value}" for name, value in self.defines)
        return f"{self.name!r} ({variant})" if variant else repr(self.name)


# It is frozen by its own methods, and a dataclass that derives from it must be too.
vars(BuildSpec)["__dataclass_params__"].frozen = True


class Compiler:
    """Turns a BuildSpec into a file, and the file into a Python object.

    Return a subclass from `OpBuilder.compiler()`. The engine adds the cache, locks and bundles.
    """

    _asks_the_linker = False
    """Whether the files that `ldflags` name are watched through traits, and not in the recipe."""

    def facts(self, spec: BuildSpec) -> Mapping[str, str]:
        """Whatever else decides the result. Asked on every load, so it starts no process."""
        return {}

    def compile(self, spec: BuildSpec, folder: Path) -> Compiled:
        """Compile into `folder`, which is private and empty. Raise CompileError on failure."""
        raise NotImplementedError(f"{type(self).__name__} must define compile(spec, folder).")

    def load(self, artifact: Path, spec: BuildSpec) -> Any:
        """Open an artifact whose checksum was just verified. Called once a process for each."""
        return artifact.read_bytes()

    def objection(self, spec: BuildSpec, traits: Mapping[str, str], can_build: bool) -> str | None:
        """Why an entry with these traits will not do here, or None.

        When `can_build` is false the entry is the last resort: object only if it cannot run.
        Give any other reason first, since a build for another machine ignores that one.
        """
        return None

    def outdated(self, spec: BuildSpec, traits: Mapping[str, str], exact: bool) -> str | None:
        """Which input that the traits record has changed since, or None.

        When `exact` is false the entry is a bundle's or the last resort, and an input that this
        machine lacks is no change.
        """
        return None

    def _released(self, spec: BuildSpec) -> Compiler | None:
        """The compiler whose recipe an earlier release filed this spec under, if that differs."""
        return None

    def check(self, spec: BuildSpec) -> None:
        """Raise ToolchainError, with the remedy, if this machine cannot compile the spec."""
