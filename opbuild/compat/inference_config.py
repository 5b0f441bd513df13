"""DeepSpeed's inference config, with the settings of the layers that opbuild does not have."""

from __future__ import annotations

import dataclasses
from typing import Any

from opbuild.errors import InputError
from opbuild.models.inference.config import InferenceConfig

# DeepSpeed's parameters, in its order.
_PARAMETERS = (
    "hidden_size", "intermediate_size", "heads", "num_hidden_layers", "layer_norm_eps",
    "local_rank", "mp_size", "dtype", "pre_layer_norm", "norm_type", "stochastic_mode",
    "scale_attention", "triangular_masking", "local_attention", "window_size", "rotary_dim",
    "rotate_half", "rotate_every_two", "return_tuple", "mlp_after_attn", "mlp_act_func_type",
    "training_mp_size", "bigscience_bloom", "max_out_tokens", "min_out_tokens",
    "enable_qkv_quantization", "use_mup", "scale_attn_by_inverse_layer_idx",
    "return_single_tuple", "set_empty_params", "transposed_mode", "use_triton", "triton_autotune",
    "num_kv", "rope_theta", "invert_mask",
)  # fmt: skip
_OURS = frozenset(field.name for field in dataclasses.fields(InferenceConfig))


class DeepSpeedInferenceConfig(InferenceConfig):
    """Takes DeepSpeed's arguments. Those that no layer here reads are kept as attributes."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        settings = dict(zip(_PARAMETERS, args, strict=False))
        if len(args) > len(_PARAMETERS) or settings.keys() & kwargs.keys():
            raise InputError("DeepSpeedInferenceConfig got too many arguments, or one twice.")
        if unknown := sorted(kwargs.keys() - _OURS - set(_PARAMETERS)):
            raise InputError(
                f"DeepSpeedInferenceConfig has no setting {', '.join(unknown)}. "
                f"It has: {', '.join(_PARAMETERS)}."
            )
        settings.update(kwargs)
        super().__init__(**{name: settings.pop(name) for name in _OURS & settings.keys()})
        vars(self).update(settings)
