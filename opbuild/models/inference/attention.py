"""Self- and cross-attention with its projections, for diffusion models."""

from __future__ import annotations

import copy
import os
import threading
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from opbuild.errors import InputError
from opbuild.models.inference.config import (
    InferenceConfig,
    activation_dtype,
    divided,
    require_positive,
)
from opbuild.models.inference.loaded import op_for
from opbuild.models.inference.masks import over_scores
from opbuild.models.inference.parallel import rank_in
from opbuild.models.inference.projections import device_of
from opbuild.models.inference.quantize import LEVELS, quantize
from opbuild.models.inference.refusal import without_backward
from opbuild.models.inference.stock import read_stock_layer
from opbuild.plugin.selection import get_accelerator

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_WEIGHTS = ("attn_qkvw", "attn_qw", "attn_kw", "attn_vw", "attn_ow")
_BIASES = ("attn_qkvb", "attn_qb", "attn_kb", "attn_vb", "attn_ob")

_numbering = threading.Lock()
os.register_at_fork(after_in_child=_numbering._at_fork_reinit)  # type: ignore[attr-defined]


class DiffusersAttention(nn.Module):
    """Attention on `[B, S, C]`, then the output projection. For inference only.

    Weights are `[in, out]` and start at zero. Self-attention uses the fused `attn_qkvw` and
    `attn_qkvb`; cross-attention uses `attn_qw`, `attn_kw` and `attn_vw`, whose biases `attn_qb`,
    `attn_kb` and `attn_vb` start as None. Where one set is None, the other serves both.

    Args:
        config: It is copied, and the copy gets this layer's `layer_id`.
        context_size: The context's features. The default is `hidden_size`.
        head_size: The default is `hidden_size / heads`.
        layer_id: The default is the class's own `layer_id`, which counts the layers made.
        group: The `mp_size` ranks that divide the heads. The default is all ranks.
    """

    layer_id = 0

    attn_qkvw: Tensor | None
    attn_qkvb: Tensor | None
    attn_qw: Tensor | None
    attn_kw: Tensor | None
    attn_vw: Tensor | None
    attn_qb: Tensor | None
    attn_kb: Tensor | None
    attn_vb: Tensor | None
    attn_ow: Tensor
    attn_ob: Tensor | None

    def __init__(
        self,
        config: InferenceConfig,
        *,
        context_size: int | None = None,
        head_size: int | None = None,
        layer_id: int | None = None,
        group: ProcessGroup | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(config, InferenceConfig):
            raise InputError(
                f"config must be an InferenceConfig, not {type(config).__name__}. To convert a "
                "diffusers layer, call DiffusersAttention.from_diffusers(layer)."
            )
        hidden = config.hidden_size
        require_positive(hidden_size=hidden, heads=config.heads, mp_size=config.mp_size)
        if head_size is None:
            head_size = divided(hidden, "hidden_size", config.heads, "heads")
        context = hidden if context_size is None else context_size
        require_positive(head_size=head_size, context_size=context)
        if config.num_kv > 0 and config.num_kv != config.heads:
            raise InputError("DiffusersAttention has no grouped heads. Leave num_kv unset.")
        self.num_attention_heads_per_partition = divided(
            config.heads, "heads", config.mp_size, "mp_size"
        )
        self.hidden_size_per_attention_head = head_size
        self.hidden_size_per_partition = self.num_attention_heads_per_partition * head_size
        self.context_size = context
        self.group = group
        self.do_out_bias = True

        self.config = copy.copy(config)
        self.layer_id = self.config.layer_id = self._number(layer_id)
        # As in DeepSpeed, scores are divided by the square of this.
        self.norm_factor: float = head_size**0.25
        if config.scale_attn_by_inverse_layer_idx:
            self.norm_factor *= (self.layer_id + 1) ** 0.5
        self._create_weights()

    @classmethod
    def from_diffusers(
        cls,
        attn: nn.Module,
        *,
        dtype: torch.dtype | None = None,
        mp_size: int = 1,
        group: ProcessGroup | None = None,
    ) -> DiffusersAttention:
        """A layer with a copy of the weights of a diffusers `Attention`, on the same device.

        With `dtype=torch.int8`, activations keep the stock layer's dtype. A feature that this
        layer lacks raises `UnsupportedError`, which names it.
        """
        stock = read_stock_layer(attn)
        like = stock.weights["attn_ow"]
        assert like is not None
        config = InferenceConfig(
            hidden_size=like.size(1), heads=stock.heads, mp_size=mp_size, dtype=dtype or like.dtype
        )
        with torch.device("meta"):
            layer = cls(
                config, context_size=stock.context_size, head_size=stock.head_size, group=group
            )
        layer.norm_factor = stock.scale**-0.5
        layer.do_out_bias = stock.weights["attn_ob"] is not None
        floats = like.dtype if config.dtype == torch.int8 else config.dtype
        layer._store({**dict.fromkeys(_WEIGHTS + _BIASES), **stock.weights}, like.device, floats)
        return layer.eval()

    def load_weights(self, **weights: Tensor | None) -> None:
        """Set weights by name from the whole model's floats: each rank keeps its own heads, and
        an int8 layer quantises them. None removes a weight, and frees its memory.
        """
        self._store(weights, self.attn_ow.device, self._activations())

    def forward(
        self,
        input: Tensor,
        context: Tensor | None = None,
        input_mask: Tensor | None = None,
        *,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        """Attend from `input` to `context`, or to itself.

        A float mask is added to the scores; in any other, non-zero attends. It may be
        `[B, keys]`, `[B or B * heads, S or 1, keys]` or 4-D. The keywords are diffusers' names
        for the same two arguments, so that this layer can replace one in a transformer block.
        """
        context = _either("context", context, "encoder_hidden_states", encoder_hidden_states)
        mask = _either("input_mask", input_mask, "attention_mask", attention_mask)
        config = self.config
        rank_in(self.group, config.mp_size)
        q, k, v = self._project(input, context)
        if mask is not None:
            mask = over_scores("input_mask", mask, q, config.mp_size, self.group)
        heads: Tensor = op_for("attention", q.device).attention(
            q, k, v, mask, False, self.norm_factor**-2
        )
        # The ranks' gradients would never be added up.
        heads = without_backward(heads, "DiffusersAttention")
        batch, _, tokens, _ = heads.shape
        rows = heads.transpose(1, 2).reshape(batch * tokens, self.hidden_size_per_partition)
        bias = self.attn_ob if self.do_out_bias else None
        if config.mp_size == 1:
            out = _gemm(rows, self._weight("attn_ow"), bias)
        else:
            out = _gemm(rows, self._weight("attn_ow"), None)
            # Detached, or autograd would warn of the collective before backward is refused.
            dist.all_reduce(
                out if torch.compiler.is_compiling() else out.detach(), group=self.group
            )
            if bias is not None:
                out += bias
        return out.view(batch, tokens, out.size(1))

    def extra_repr(self) -> str:
        config = self.config
        return f"hidden_size={config.hidden_size}, heads={config.heads}, mp_size={config.mp_size}"

    def _project(self, input: Tensor, context: Tensor | None) -> tuple[Tensor, ...]:
        """Queries, keys and values as `[B, H, S, D]` views of the projections."""
        split = self.num_attention_heads_per_partition, self.hidden_size_per_attention_head
        rows = self._rows("input", input, self.config.hidden_size)
        batch, tokens, _ = input.shape
        if context is None and self.attn_qkvw is not None:
            fused = _gemm(rows, self._weight("attn_qkvw"), self.attn_qkvb)
            return fused.view(batch, tokens, 3, *split).permute(2, 0, 3, 1, 4).unbind()
        (qw, kw, vw), (qb, kb, vb) = self._separate_weights()
        name, source = ("input", input) if context is None else ("context", context)
        source_rows = self._rows(name, source, kw.size(0))
        shape = source.size(0), source.size(1), *split
        return (
            _gemm(rows, qw, qb).view(batch, tokens, *split).transpose(1, 2),
            _gemm(source_rows, kw, kb).view(shape).transpose(1, 2),
            _gemm(source_rows, vw, vb).view(shape).transpose(1, 2),
        )

    def _separate_weights(self) -> tuple[tuple[Tensor, ...], tuple[Tensor | None, ...]]:
        if self.attn_qw is None and self.attn_qkvw is not None:
            bias = self.attn_qkvb
            biases = (None, None, None) if bias is None else bias.chunk(3)
            return self._weight("attn_qkvw").chunk(3, dim=1), biases
        weights = self._weight("attn_qw"), self._weight("attn_kw"), self._weight("attn_vw")
        return weights, (self.attn_qb, self.attn_kb, self.attn_vb)

    def _rows(self, name: str, x: Tensor, features: int) -> Tensor:
        device, dtype = device_of(name, x), self._activations()
        if x.dim() != 3 or x.size(2) != features:
            raise InputError(
                f"{name} must be [batch, tokens, {features}] for this layer; it is {list(x.shape)}."
            )
        if x.dtype == torch.float32:
            x = x.to(dtype)
        mixed = x.dtype != dtype and not (
            x.is_floating_point() and torch.is_autocast_enabled(device.type)
        )
        if mixed or device != self.attn_ow.device:
            raise InputError(
                f"{name} is {x.dtype} on {device}, and this layer is {dtype} on "
                f"{self.attn_ow.device}. Move one of them with .to()."
            )
        return x.flatten(0, 1)

    def _activations(self) -> torch.dtype:
        weight = self.attn_ow
        like: Tensor = self.get_buffer("attn_ow_absmax") if weight.dtype == torch.int8 else weight
        return like.dtype

    def _weight(self, name: str) -> Tensor:
        weight: Tensor | None = getattr(self, name)
        if weight is None:
            raise InputError(f"This call needs {name}, which is None. Set it with load_weights.")
        if weight.dtype == torch.int8:
            absmax = getattr(self, f"{name}_absmax")
            floats: Tensor = op_for("inference", weight.device).dequantize(weight, absmax)
            return floats
        return weight

    @classmethod
    def _number(cls, chosen: int | None) -> int:
        if chosen is not None:
            if not isinstance(chosen, int) or chosen < 0:
                raise InputError(f"layer_id must be 0 or more, and it is {chosen!r}.")
            return chosen
        with _numbering:
            DiffusersAttention.layer_id += 1
            return DiffusersAttention.layer_id - 1

    def _shapes(self, inner: int) -> dict[str, tuple[int, ...]]:
        hidden, context = self.config.hidden_size, self.context_size
        inputs = (hidden, hidden, context, context, inner)
        outputs = (3 * inner, inner, inner, inner, hidden)
        return {
            **{name: (i, o) for name, i, o in zip(_WEIGHTS, inputs, outputs, strict=True)},
            **{name: (o,) for name, o in zip(_BIASES, outputs, strict=True)},
        }

    def _create_weights(self) -> None:
        config, floats = self.config, activation_dtype(self.config)
        device = get_accelerator().current_device_name() if config.bigscience_bloom else None
        for name, shape in self._shapes(self.hidden_size_per_partition).items():
            if name in ("attn_qb", "attn_kb", "attn_vb"):
                self.register_parameter(name, None)
                continue
            dtype = config.dtype if name in _WEIGHTS else floats
            zeros = torch.zeros(shape, dtype=dtype, device=device)
            self.register_parameter(name, nn.Parameter(zeros, requires_grad=False))
            if dtype == torch.int8:
                absmax = torch.full(shape[1:], LEVELS, dtype=floats, device=device)
                self.register_buffer(f"{name}_absmax", absmax)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _store(
        self, weights: dict[str, Tensor | None], device: torch.device, floats: torch.dtype
    ) -> None:
        ranks, rank = self.config.mp_size, rank_in(self.group, self.config.mp_size)
        shapes = self._shapes(self.hidden_size_per_partition * ranks)
        int8 = self.config.dtype == torch.int8

        def own(name: str, whole: Tensor, dtype: torch.dtype) -> Tensor:
            part = _shard(name, whole, rank, ranks)
            return part.to(device, dtype, copy=True, memory_format=torch.contiguous_format)

        # Nothing is replaced until every weight has passed.
        ready: dict[str, Tensor | None] = {}
        for name, whole in weights.items():
            _check_weight(name, whole, shapes)
            if whole is None:
                ready[name] = None
                if int8 and name in _WEIGHTS:
                    ready[f"{name}_absmax"] = None
            elif int8 and name in _WEIGHTS:
                # Before sharding, so that any number of ranks holds the same numbers.
                levels, absmax = quantize(name, whole, floats)
                ready[name] = own(name, levels, torch.int8)
                ready[f"{name}_absmax"] = own(f"{name[:-1]}b", absmax, floats)
            else:
                ready[name] = own(name, whole, floats)
        for name, tensor in ready.items():
            if tensor is not None and name in shapes:
                tensor = nn.Parameter(tensor, requires_grad=False)
            setattr(self, name, tensor)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # A plain copy between floats and int8 would silently give other weights.
        for name in _WEIGHTS:
            key, mine = prefix + name, getattr(self, name)
            theirs = state_dict.get(key)
            if mine is None or not isinstance(theirs, Tensor) or theirs.dim() != 2:
                continue
            if mine.dtype == torch.int8 and theirs.is_floating_point():
                pair = quantize(key, theirs.detach(), self._activations())
                state_dict[key], state_dict[f"{key}_absmax"] = pair
            elif mine.is_floating_point() and f"{key}_absmax" in state_dict:
                state_dict[key] = theirs * (state_dict.pop(f"{key}_absmax").float() / LEVELS)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _gemm(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.mm(rows, weight) if bias is None else torch.addmm(bias, rows, weight)


def _either(name: str, value: Tensor | None, alias: str, other: Tensor | None) -> Tensor | None:
    if value is not None and other is not None:
        raise InputError(f"{name} and {alias} are the same argument. Pass one of them.")
    return other if value is None else value


def _check_weight(name: str, whole: object, shapes: dict[str, tuple[int, ...]]) -> None:
    if name not in shapes:
        raise InputError(f"This layer has no weight {name!r}. It has: {', '.join(shapes)}.")
    if whole is None and name != "attn_ow":
        return
    if (
        not isinstance(whole, Tensor)
        or not whole.is_floating_point()
        or whole.shape != shapes[name]
    ):
        found = f"{list(whole.shape)} {whole.dtype}" if isinstance(whole, Tensor) else repr(whole)
        raise InputError(
            f"{name} must be {list(shapes[name])} floats, for all ranks' heads; it is {found}. "
            "Weights are [in, out]: for an nn.Linear's, pass weight.t()."
        )


def _shard(name: str, whole: Tensor, rank: int, ranks: int) -> Tensor:
    """One rank's heads of a weight or a bias."""
    if name == "attn_ob":
        return whole
    if name == "attn_ow":
        return whole.chunk(ranks)[rank]
    parts = 3 if name.startswith("attn_qkv") else 1
    return torch.unflatten(whole, -1, (parts, ranks, -1)).select(-2, rank).flatten(-2)
