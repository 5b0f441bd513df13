"""What an NVRTC build loads as: its kernels, by name."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from opbuild.errors import InputError, UnsupportedError
from opbuild.jit import engine, targets

if TYPE_CHECKING:
    from opbuild.cuda.kernel import Entry, Kernel

Image = Mapping[str, Any]


class UnknownKernelError(InputError, AttributeError):
    """No one kernel has this name."""


class Module:
    """`module.scale` is a kernel, and so are `module["ns::scale"]` and `module["scale<float>"]`."""

    def __init__(
        self,
        label: str,
        images: Sequence[Image],
        code: Mapping[str, bytes],
        instantiate: Callable[[str], Module],
    ) -> None:
        self._label, self._images, self._code = label, images, code
        self._instantiate = instantiate
        self._kernels: dict[str, Kernel] = {}

    def __repr__(self) -> str:
        return f"<kernels of {self._label}: {', '.join(self._names())}>"

    def __dir__(self) -> list[str]:
        short = (name.rpartition("::")[2] for name in self._names())
        return ["constants", *filter(str.isidentifier, short)]

    def __getattr__(self, name: str) -> Kernel:
        if name.startswith("__"):
            raise AttributeError(name)
        kernel = vars(self)[name] = self[name]
        return kernel

    def __getitem__(self, name: str) -> Kernel:
        if name not in self._kernels:
            self._kernels[name] = engine.pickles_as(self._find(name), operator.getitem, self, name)
        return self._kernels[name]

    @functools.cached_property
    def constants(self) -> dict[str, int]:
        """What the global integers start as, in the code for the first visible GPU."""
        gpus = targets.visible_gpus()
        fitting = [i for i in self._images if gpus and targets.runs_on(i["arch"], gpus[0])]
        images = sorted(fitting or self._images, key=_fit)
        return {name: value for image in images for name, value in image["constants"].items()}

    def _names(self) -> list[str]:
        return sorted({k["name"] for image in self._images for k in image["kernels"].values()})

    def _find(self, name: str) -> Kernel:
        from opbuild.cuda.kernel import Kernel

        if not isinstance(name, str):
            raise InputError(f"{name!r} is no kernel's name. Write module.kernel[grid, block].")
        wanted = "".join(name.split())
        found = self._matches(wanted.__eq__) or self._matches(lambda n: n.endswith(f"::{wanted}"))
        if not found and "<" in name and not any(name in i["instances"] for i in self._images):
            return self._instantiate(name)[name]
        if not found:
            raise UnknownKernelError(
                f"{self._label} has no kernel {name!r}. It has: "
                f"{', '.join(self._names()) or 'none'}.\n"
                f'  Name a template with its arguments, as in module["{name}<float>"].'
            )
        if len({image["arch"] for image, _ in found}) < len(found):
            names = sorted({image["kernels"][symbol]["name"] for image, symbol in found})
            raise UnknownKernelError(
                f"{self._label} has several kernels called {name!r} ({', '.join(names)}). "
                "Give the namespace, or give each a name of its own."
            )
        return Kernel(name, functools.partial(self._entry, name, found))

    def _matches(self, is_meant: Callable[[str], bool]) -> list[tuple[Image, str]]:
        found = []
        for image in self._images:
            names = [(kernel["name"], symbol) for symbol, kernel in image["kernels"].items()]
            names += [item for item in image["instances"].items() if item[1] in image["kernels"]]
            symbols = {symbol for name, symbol in names if is_meant("".join(name.split()))}
            found += [(image, symbol) for symbol in symbols]
        return found

    def _entry(self, name: str, found: list[tuple[Image, str]], gpu: tuple[int, int]) -> Entry:
        from opbuild.cuda.kernel import Entry

        fitting = [
            (image, symbol) for image, symbol in found if targets.runs_on(image["arch"], gpu)
        ]
        if not fitting:
            built = ";".join(image["arch"] for image, _ in found)
            raise UnsupportedError(
                f"{name} was built for {built}, and this GPU is {gpu[0]}.{gpu[1]}. "
                "Add that to TORCH_CUDA_ARCH_LIST, or to the builder's cuda_archs()."
            )
        image, symbol = max(fitting, key=lambda pair: _fit(pair[0]))
        kernel, capability = image["kernels"][symbol], targets.split_arch(image["arch"])[0]
        return Entry(
            self._code[image["file"]], capability, symbol, kernel["parameters"], kernel["waits"]
        )


def _fit(image: Image) -> tuple[bool, tuple[int, int], bool]:
    """Of the images that run on a GPU, the greatest suits it best."""
    capability, kind, is_ptx = targets.split_arch(image["arch"])
    return not is_ptx, capability, bool(kind)
