"""Turns a file's tensors into a model's, by the model's own library's rules.

transformers renames keys and fuses tensors as it loads. Mixtral's files have three matrices for
each expert, for one, and its layers have two tensors for all.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from opbuild.deepcompile.integrations.libraries import DIFFUSION, PRETRAINED, is_a, stock_class


def converted(
    model: Any, stored: Mapping[str, Tensor], wanted: Mapping[str, object]
) -> Iterator[tuple[str, Tensor]]:
    """The stored tensors under the model's names. Only one that is fused is in memory at once."""
    if is_a(model, PRETRAINED):
        yield from _by_transformers(model, stored, wanted)
        return
    stored = dict(stored)
    if is_a(model, DIFFUSION):
        model._fix_state_dict_keys_on_load(stored)
    yield from stored.items()


def _by_transformers(
    model: Any, stored: Mapping[str, Tensor], wanted: Mapping[str, object]
) -> Iterator[tuple[str, Tensor]]:
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    names = (model.base_model_prefix, dict(wanted))
    pending: dict[str, Any] = {}
    for key in sorted(stored, key=loading.dot_natural_key):  # expert 2 comes before expert 10
        name, pattern = loading.rename_source_key(key, renamings, converters, *names)
        if name not in wanted and key in wanted:
            name, pattern = key, None
        if pattern is None or name not in wanted:
            yield name, stored[key]
            continue
        if name not in pending:
            pending[name] = copy.deepcopy(by_pattern[pattern])
        pending[name].add_tensor(name, key, pattern, stored[key])
    if not pending:
        return
    # Some conversions look up a parameter's shape, which a shard or an adapter would hide.
    with torch.device("meta"):
        twin = stock_class(model)(copy.deepcopy(model.config))
    for name, converter in pending.items():
        for target, value in converter.convert(name, model=twin, config=model.config).items():
            yield target, value[0] if isinstance(value, list) else value
