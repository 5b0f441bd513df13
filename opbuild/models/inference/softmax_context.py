"""A decoder layer's attention, over a KV cache in the workspace."""

from __future__ import annotations

import math
import operator
from numbers import Real
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from opbuild.errors import InputError
from opbuild.models.inference.config import FLOATS, InferenceConfig, divided, require_positive
from opbuild.models.inference.loaded import op_for
from opbuild.models.inference.masks import combined, over_scores
from opbuild.models.inference.projections import ConfiguredOp, Triple, device_of
from opbuild.models.inference.workspace import Need, WorkspaceOp
from opbuild.plugin.selection import get_accelerator

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from opbuild.ops.workspace import KVCache


class SoftmaxContextOp(ConfiguredOp):
    """Rotates and caches new tokens, and attends over all so far. For inference only.

    It uses the process's cache unless given a private `workspace`. `group` says which heads of a
    mask or of ALiBi are this rank's.
    """

    def __init__(
        self,
        config: InferenceConfig | None = None,
        *,
        workspace: WorkspaceOp | None = None,
        group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(config)
        self.workspace = workspace or WorkspaceOp(self.config)
        self.group = group

    def forward(
        self,
        query_key_value: Tensor,
        attn_mask: Tensor | None,
        heads: int,
        num_kv: int,
        norm_factor: float,
        no_masking: bool,
        layer_id: int,
        num_layers: int,
        alibi: Tensor | None = None,
        is_prompt: bool | None = None,
        token_idx: Tensor | int | None = None,
        position_ids: Tensor | None = None,
    ) -> Triple:
        """Returns the `[B, S, heads * D]` context, and views of the cache's keys and values.

        Args:
            query_key_value: `[B, S, (heads + 2 * num_kv) * D]`: queries, keys, then values.
            attn_mask: Over every key so far. Floats are added; otherwise non-zero attends.
            heads: Query heads on this rank.
            num_kv: Key and value heads on this rank; 0 or less means `heads`.
            norm_factor: Scores are scaled by its square.
            no_masking: Ignore `attn_mask`. The config's causal and window masks still apply.
            layer_id: This layer's place in the cache, below `num_layers`.
            num_layers: The layers that share the cache.
            alibi: `[B * heads, 1, keys]`, added to the scaled scores.
            is_prompt: Start new sequences. None means "if S > 1".
            token_idx: The tokens in each sequence after this call; for a right-padded prompt, the
                real ones. As a tensor on the device it lets one graph serve every step, and the
                views then span the whole cache.
            position_ids: `[B, S]` rotary positions. The default is each token's row in the cache.
        """
        qkv, config = query_key_value, self.config
        need = _need(qkv, heads, num_kv, layer_id, num_layers)
        if (
            not isinstance(norm_factor, (float, Real, torch.SymFloat))
            or not abs(norm_factor) < math.inf
        ):
            raise InputError(f"norm_factor must be a finite number, and it is {norm_factor!r}.")
        batch, tokens, _ = qkv.shape
        prompt = tokens > 1 if is_prompt is None else bool(is_prompt)
        count = _count(token_idx, qkv.device)
        sequences = self.workspace._sequences(need, layer_id, tokens, prompt, config)
        cache = sequences.cache

        # Masks come first, so that a bad one leaves the cache as it was.
        width = tokens if prompt else _width(cache, layer_id, tokens, count)
        mask = None if no_masking else attn_mask
        if mask is not None or alibi is not None:
            given = {"attn_mask": mask, "alibi": alibi}
            like = qkv[:, None].expand(batch, heads, tokens, -1)
            mask, width = self._given_masks(given, like, width, None if prompt else count)
        mask = combined(mask, self._visible(qkv, width, prompt, count))

        rotates = config.rotary_dim > 0 and (config.rotate_half or config.rotate_every_two)
        query, keys, values = op_for("inference", qkv.device).rotate_append(
            qkv,
            cache,
            layer_id,
            end=tokens if prompt else count,
            rotary_dim=config.rotary_dim if rotates else 0,
            interleaved=not config.rotate_half,
            theta=config.rope_theta,
            positions=position_ids,
        )
        sequences.batches[layer_id] = batch if width else 0
        if not torch.compiler.is_compiling():
            sequences.host_calls = 0 if isinstance(count, Tensor) else sequences.host_calls + 1
        if prompt:
            cache.reset(layer_id, keep=tokens)
        seen = (
            (keys, values) if keys.size(2) == width else (keys[:, :, :width], values[:, :, :width])
        )
        context = op_for("attention", qkv.device).attention(
            query, *seen, mask, prompt and config.triangular_masking, norm_factor * norm_factor
        )
        if prompt and count is not None:
            # Appending nothing sets the length, which drops the padding.
            nothing = query.new_empty((batch, need.heads, 0, need.head_size))
            keys, values = cache.append(layer_id, nothing, nothing, count)
        return context.transpose(1, 2).flatten(2), keys, values

    def _given_masks(
        self,
        given: dict[str, Tensor | None],
        queries: Tensor,
        width: int,
        count: Tensor | int | None,
    ) -> tuple[Tensor | None, int]:
        """The caller's masks as one, and the number of keys to attend over."""
        masks = []
        for name, tensor in given.items():
            if tensor is None:
                continue
            mask = over_scores(name, tensor, queries, self.config.mp_size, self.group)
            if name == "alibi" and (mask.size(1) != queries.size(1) or mask.dtype == torch.bool):
                raise InputError(
                    f"alibi is {list(tensor.shape)} {tensor.dtype}. It must hold floats for every "
                    "head: [batch * heads, 1, keys] or [1, heads, 1, keys]."
                )
            if mask.size(3) < width:
                _check_covers(name, mask.size(3), width, count)
                width = mask.size(3)
            masks.append(mask)
        merged = None
        for mask in masks:
            merged = combined(merged, mask[..., :width])
        return merged, width

    def _visible(
        self, qkv: Tensor, width: int, prompt: bool, count: Tensor | int | None
    ) -> Tensor | None:
        """Which keys each new token may see, where attention's causal flag cannot say it."""
        config, tokens = self.config, qkv.size(1)
        causal = config.triangular_masking and tokens > 1 and not prompt
        window = config.local_attention and width > config.window_size
        bounded = isinstance(count, Tensor) or (count is not None and count < width)
        if not (causal or window or bounded):
            return None
        keys = torch.arange(width, device=qkv.device)
        visible = keys < count if bounded and count is not None else None
        if causal or window:
            end = width if prompt or count is None else count
            ages = torch.arange(-tokens, 0, device=qkv.device)[:, None] + end - keys
            visible = combined(visible, ages >= 0 if causal else None)
            visible = combined(visible, ages < config.window_size if window else None)
        return visible


def _need(qkv: Tensor, heads: int, num_kv: int, layer_id: int, num_layers: int) -> Need:
    device = device_of("query_key_value", qkv)
    if qkv.dim() != 3 or qkv.dtype not in FLOATS or qkv.size(2) == 0:
        raise InputError(
            "query_key_value must be [batch, tokens, features] in float32, float16 or bfloat16; "
            f"it is {list(qkv.shape)} {qkv.dtype}."
        )
    require_positive(heads=heads, num_layers=num_layers)
    if not 0 <= layer_id < num_layers:
        raise InputError(f"layer_id must be from 0 to {num_layers - 1}, and it is {layer_id}.")
    kv_heads = num_kv if num_kv > 0 else heads
    divided(heads, "heads", kv_heads, "num_kv")
    size = divided(
        qkv.size(2), "query_key_value's width", heads + 2 * kv_heads, "heads + 2 * num_kv"
    )
    return Need(num_layers, max(qkv.size(0), 1), kv_heads, size, qkv.dtype, device)


def _count(token_idx: Tensor | int | None, device: torch.device) -> Tensor | int | None:
    """`token_idx` as a number, or as a tensor of no dimensions on the device."""
    if token_idx is None or isinstance(token_idx, int):
        return token_idx
    if not isinstance(token_idx, Tensor):
        try:
            return operator.index(token_idx)
        except TypeError:
            raise InputError(f"token_idx must be an integer, not {token_idx!r}.") from None
    if token_idx.numel() != 1 or token_idx.dtype not in (torch.int32, torch.int64):
        raise InputError(
            f"token_idx must be one integer; it is {list(token_idx.shape)} {token_idx.dtype}."
        )
    if token_idx.device != device:
        raise InputError(
            f"token_idx is on {token_idx.device}, and the input is on {device}. Move it there, or "
            "pass a Python integer."
        )
    return token_idx.reshape(())


def _width(cache: KVCache, layer: int, tokens: int, count: Tensor | int | None) -> int:
    """The keys that a step will see. The cache itself refuses a step that does not fit."""
    if isinstance(count, Tensor):
        return cache.max_tokens
    wanted = (cache.length(layer) or 0) + tokens if count is None else count
    return max(0, min(wanted, cache.max_tokens))


def _check_covers(name: str, covered: int, width: int, count: Tensor | int | None) -> None:
    if isinstance(count, Tensor):
        # The cache's later rows are not in use yet, and a graph cannot ask how many are.
        if torch.compiler.is_compiling() or get_accelerator(count.device).is_capturing():
            return
        width = min(width, int(count))
    if covered < width:
        raise InputError(
            f"{name} covers {covered} keys, and the sequence has {width}. Extend it over every "
            "token so far, the new ones included."
        )
