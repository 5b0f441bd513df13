"""The other ranks: checking that they are about to do what this one is, and agreeing on a plan.

This goes over a host-side connection of its own. So it never waits for the device, has its own
timeout, and cannot be mistaken for one of the collectives that it guards.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from opbuild import _torch
from opbuild.deepcompile.errors import RankError
from opbuild.deepcompile.sharding import side_channel
from opbuild.errors import InputError, OpBuildError
from opbuild.plugin.accelerator import Accelerator

Value = TypeVar("Value")

_WORDS = 3  # numbers in one exchange: every message has one size, whatever the ranks are doing
_TEXT = 400


def default_group(accelerator: Accelerator, timeout: timedelta) -> dist.ProcessGroup | None:
    """The world, which is joined now if a launcher started several ranks and nobody has yet."""
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        if accelerator.device_type != "cpu" and "LOCAL_RANK" in os.environ:
            accelerator.set_device(int(os.environ["LOCAL_RANK"]) % accelerator.device_count())
        dist.init_process_group(accelerator.communication_backend_name(), timeout=timeout)
    return dist.group.WORLD if dist.is_initialized() else None


class Peers:
    def __init__(
        self, group: dist.ProcessGroup | None, device: torch.device, timeout: timedelta
    ) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise InputError(
                f"group={group!r} is not a process group that this rank belongs to.\n"
                "  Pass one from torch.distributed.new_group(), or None for all ranks."
            )
        self.group, self.timeout = group, timeout
        self.rank, self.world = (group.rank(), group.size()) if group else (0, 1)
        self.backend = _backend_for(group, device) if group else ""
        self._control: Any = None
        if group is not None and self.world > 1 and self.backend != "fake":
            with self._waiting_for("shard()"):
                self._control = side_channel.connect(group, timeout)

    @contextlib.contextmanager
    def _waiting_for(self, what: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RankError(
                f"Rank {self.rank} waited for the others at {what}, and one has died or did not "
                f"come within {self.timeout.total_seconds():g} s.\n"
                f"  The connection said: {str(error).splitlines()[0][:200]}\n"
                "  Every rank must make the same calls on a sharded model, reads of its weights "
                "included. If a rank is only slow, raise shard(timeout=...)."
            ) from error

    def agree(self, what: str, detail: object = None, least_of: Sequence[int] = ()) -> list[int]:
        """Raise unless all ranks pass the same `what` and `detail`. Gives each number's least."""
        if self._control is None:
            return list(least_of)
        digest = hashlib.blake2b(repr((what, detail)).encode(), digest_size=7).digest()
        mark = int.from_bytes(digest, "big")
        words = [mark, -mark, *least_of, *[0] * (_WORDS - len(least_of))]
        message = torch.tensor(words, dtype=torch.int64, device="cpu")
        with self._waiting_for(what):
            self._control.allreduce(message, dist.ReduceOp.MIN).wait()
        low, negated_high, *least = message.tolist()
        if low != -negated_high:
            raise self._disagreement(f"{what} [{digest.hex()[:6]}]")
        return least[: len(least_of)]

    def _disagreement(self, ours: str) -> RankError:
        first: dict[str, int] = {}
        for rank, theirs in enumerate(self._all_bytes(ours, ours.encode()[:_TEXT].ljust(_TEXT))):
            first.setdefault(theirs.decode(errors="replace").rstrip(), rank)
        lines = "".join(f"  Rank {rank} is at {what}\n" for what, rank in list(first.items())[:4])
        return RankError(
            f"The ranks disagree.\n{lines}"
            "  All must shard the same model with the same settings, and use the same parameters "
            "in the same order: control flow cannot depend on the rank or on its data."
        )

    def _all_bytes(self, what: str, ours: bytes) -> list[bytes]:
        buffers = [bytearray(ours) for _ in range(self.world + 1)]
        sent, *received = (torch.frombuffer(buffer, dtype=torch.uint8) for buffer in buffers)
        with self._waiting_for(what):
            self._control.allgather([received], [sent]).wait()
        return [bytes(buffer) for buffer in buffers[1:]]

    def exchange(self, what: str, value: Value) -> list[Value]:
        """Every rank's value, which must be small and pickle."""
        if self._control is None:
            return [value]
        ours = pickle.dumps(value)
        (negated_longest,) = self.agree(what, least_of=[-len(ours)])
        return [pickle.loads(data) for data in self._all_bytes(what, ours.ljust(-negated_longest))]

    def together(self, what: str, action: Callable[[], Value], advice: str = "") -> list[Value]:
        """Every rank's result of an action that has no collectives. If one fails, all raise.

        `what` completes "Rank 1 could not ...".
        """
        outcome: Value | OpBuildError
        try:
            outcome = action()
        except OpBuildError as error:
            outcome = error
        except Exception as error:
            message = f"Rank {self.rank} could not {what}: {type(error).__name__}: {error}"
            outcome = OpBuildError(f"{message}\n  {advice}" if advice else message)
            outcome.__cause__ = error
        outcomes = self.exchange(f"an attempt to {what}", outcome)
        for candidate in (outcome, *outcomes):
            if isinstance(candidate, OpBuildError):
                raise candidate
        return cast(list[Value], outcomes)

    def on_first_rank(self, what: str, action: Callable[[], Value], advice: str = "") -> Value:
        """Run an action once, and give every rank its result or its failure."""
        results = self.together(what, lambda: None if self.rank else action(), advice)
        return cast(Value, results[0])

    def broadcast(self, tensor: Tensor) -> None:
        """Give every rank the first one's values."""
        if self._control is not None and self.group is not None:
            with self._waiting_for("a broadcast"):
                self.group.broadcast(tensor.view(-1).view(torch.uint8), 0).wait()

    def all_gather(self, shard: Tensor) -> Tensor:
        """Every rank's flat tensor, end to end."""
        if self.group is None:
            return shard.clone()
        functional = _torch.functional_collectives
        with self._waiting_for("an all-gather"):
            pending = functional.all_gather_into_tensor(shard, self.world, self.group.group_name)
            whole: Tensor = functional.wait_tensor(pending)
        return whole

    def norm(self, ours: Tensor, order: float) -> Tensor:
        """The norm of a whole tensor, from that of this rank's part."""
        norms = self.all_gather(ours.reshape(1))
        whole: Tensor = norms.sum() if order == 0 else torch.linalg.vector_norm(norms, order)
        return whole.reshape(ours.shape)


def _backend_for(group: dist.ProcessGroup, device: torch.device) -> str:
    config = dist.get_backend_config(group)
    backends = dict(pair.split(":") for pair in config.split(",") if ":" in pair)
    if device.type not in backends:
        raise InputError(
            f"The process group ({config}) cannot carry {device.type} tensors.\n"
            "  Create it with get_accelerator().communication_backend_name()."
        )
    return backends[device.type]
