"""Every error that opbuild raises. A message gives the cause, the evidence and the next step."""

__all__ = [
    "AcceleratorError",
    "ArgumentTypeError",
    "BuildError",
    "CacheError",
    "CompileError",
    "InputError",
    "KernelError",
    "NotPrebuiltError",
    "OpBuildError",
    "ToolchainError",
    "UnknownOpError",
    "UnsupportedError",
]


class OpBuildError(RuntimeError):
    """Base of every error of ours. A RuntimeError, which is what torch's own loaders raise."""


class InputError(OpBuildError, ValueError):
    """An argument or a setting is wrong."""


class ArgumentTypeError(InputError, TypeError):
    """A native function got too many or too few arguments, or one of the wrong type."""


class UnsupportedError(OpBuildError, NotImplementedError):
    """The request makes sense, but this op or back end cannot serve it."""


class KernelError(OpBuildError):
    """Native code threw an exception, or the device refused a launch."""


class AcceleratorError(OpBuildError):
    """An accelerator is unknown, unavailable, ambiguous or broken."""


class UnknownOpError(OpBuildError, LookupError):
    """No builder has the requested name."""


class BuildError(OpBuildError):
    """An op could not be built or loaded."""


class CompileError(BuildError):
    """The compiler or the linker failed."""


class ToolchainError(BuildError):
    """A tool is missing, or the tools do not fit one another."""


class CacheError(BuildError):
    """The cache cannot be written, or cannot be trusted."""


class NotPrebuiltError(BuildError):
    """Compiling is forbidden, and no cache or bundle holds the op."""
