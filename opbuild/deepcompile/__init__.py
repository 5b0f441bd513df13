"""Sharded training by graph passes, within a memory budget.

model = opbuild.deepcompile.fully_shard(model, memory_budget="40GiB")
optimizer = torch.optim.AdamW(model.parameters())
"""

from typing import TYPE_CHECKING

from opbuild._lazy import lazy_names
from opbuild.deepcompile.errors import BudgetError as BudgetError
from opbuild.deepcompile.errors import RankError as RankError
from opbuild.deepcompile.helpers.liveness import count_inflight_values as count_inflight_values
from opbuild.deepcompile.helpers.liveness import get_last_uses as get_last_uses
from opbuild.deepcompile.helpers.liveness import get_real_uses as get_real_uses
from opbuild.deepcompile.helpers.nodes import dtype_to_elem_size as dtype_to_elem_size
from opbuild.deepcompile.helpers.nodes import exclude_from_act_offload as exclude_from_act_offload
from opbuild.deepcompile.helpers.nodes import get_activation_node_names as get_activation_node_names
from opbuild.deepcompile.helpers.nodes import get_index_by_graph_id as get_index_by_graph_id
from opbuild.deepcompile.helpers.nodes import get_input_nodes as get_input_nodes
from opbuild.deepcompile.helpers.nodes import get_no_copy_ops as get_no_copy_ops
from opbuild.deepcompile.helpers.nodes import get_param_nodes as get_param_nodes
from opbuild.deepcompile.helpers.nodes import is_comm_op as is_comm_op
from opbuild.deepcompile.helpers.nodes import is_release_node as is_release_node
from opbuild.deepcompile.helpers.nodes import tensor_meta_size as tensor_meta_size
from opbuild.deepcompile.helpers.profiling import add_mem_profile_nodes as add_mem_profile_nodes
from opbuild.deepcompile.runtime import add_pre_backward_hook as add_pre_backward_hook
from opbuild.deepcompile.runtime import (
    deepcompile_backward_prologue as deepcompile_backward_prologue,
)
from opbuild.deepcompile.runtime import get_deepcompile_handle as get_deepcompile_handle
from opbuild.deepcompile.runtime import is_backend_inductor as is_backend_inductor
from opbuild.deepcompile.runtime import is_deepcompile_supported as is_deepcompile_supported
from opbuild.deepcompile.runtime import log_rank0 as log_rank0

# These import the compiler or torch.distributed.checkpoint, which takes seconds.
if TYPE_CHECKING:
    from opbuild.deepcompile.checkpoint.save_load import load_checkpoint as load_checkpoint
    from opbuild.deepcompile.checkpoint.save_load import save_checkpoint as save_checkpoint
    from opbuild.deepcompile.helpers.host_values import (
        NodeValueOffloadHelper as NodeValueOffloadHelper,
    )
    from opbuild.deepcompile.helpers.host_values import TensorOffloadHelper as TensorOffloadHelper
    from opbuild.deepcompile.helpers.host_values import materialize_fake as materialize_fake
    from opbuild.deepcompile.integrations.pretrained import load_pretrained as load_pretrained
    from opbuild.deepcompile.integrations.pretrained import save_pretrained as save_pretrained
    from opbuild.deepcompile.integrations.trainer import Seq2SeqTrainer as Seq2SeqTrainer
    from opbuild.deepcompile.integrations.trainer import Trainer as Trainer
    from opbuild.deepcompile.optim.clipping import clip_grad_norm_ as clip_grad_norm_
    from opbuild.deepcompile.planning.report import Plan as Plan
    from opbuild.deepcompile.planning.report import get_plan as get_plan
    from opbuild.deepcompile.sharding.front import fully_shard as fully_shard
    from opbuild.deepcompile.sharding.front import no_sync as no_sync
    from opbuild.deepcompile.sharding.front import shard as shard
    from opbuild.deepcompile.sharding.state_dict import full_state_dict as full_state_dict

_NAMES = {
    "NodeValueOffloadHelper": "opbuild.deepcompile.helpers.host_values",
    "Plan": "opbuild.deepcompile.planning.report",
    "TensorOffloadHelper": "opbuild.deepcompile.helpers.host_values",
    "clip_grad_norm_": "opbuild.deepcompile.optim.clipping",
    "full_state_dict": "opbuild.deepcompile.sharding.state_dict",
    "get_plan": "opbuild.deepcompile.planning.report",
    "load_checkpoint": "opbuild.deepcompile.checkpoint.save_load",
    "load_pretrained": "opbuild.deepcompile.integrations.pretrained",
    "materialize_fake": "opbuild.deepcompile.helpers.host_values",
    "no_sync": "opbuild.deepcompile.sharding.front",
    "save_checkpoint": "opbuild.deepcompile.checkpoint.save_load",
    "fully_shard": "opbuild.deepcompile.sharding.front",
    "save_pretrained": "opbuild.deepcompile.integrations.pretrained",
    "shard": "opbuild.deepcompile.sharding.front",
}
# Not in __all__, so that `import *` works without transformers.
_TRAINERS = dict.fromkeys(["Seq2SeqTrainer", "Trainer"], "opbuild.deepcompile.integrations.trainer")

if not TYPE_CHECKING:
    _LOADED = [
        name for name, value in vars().items() if callable(value) and value is not lazy_names
    ]
    __all__ = sorted([*_LOADED, *_NAMES])
    __getattr__, __dir__ = lazy_names(__name__, _NAMES | _TRAINERS)
