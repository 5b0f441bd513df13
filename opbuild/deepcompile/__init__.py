"""Sharded training by graph passes, within a memory budget.

model = opbuild.deepcompile.shard(model, memory_budget="40GiB")
optimizer = torch.optim.AdamW(model.parameters())
"""

from typing import TYPE_CHECKING

from opbuild._lazy import lazy_names

if TYPE_CHECKING:
    from opbuild.deepcompile.checkpoint import load_checkpoint as load_checkpoint
    from opbuild.deepcompile.checkpoint import save_checkpoint as save_checkpoint
    from opbuild.deepcompile.errors import BudgetError as BudgetError
    from opbuild.deepcompile.errors import RankError as RankError
    from opbuild.deepcompile.gradients import clip_grad_norm_ as clip_grad_norm_
    from opbuild.deepcompile.host_values import NodeValueOffloadHelper as NodeValueOffloadHelper
    from opbuild.deepcompile.host_values import TensorOffloadHelper as TensorOffloadHelper
    from opbuild.deepcompile.host_values import materialize_fake as materialize_fake
    from opbuild.deepcompile.liveness import count_inflight_values as count_inflight_values
    from opbuild.deepcompile.liveness import get_last_uses as get_last_uses
    from opbuild.deepcompile.liveness import get_real_uses as get_real_uses
    from opbuild.deepcompile.nodes import dtype_to_elem_size as dtype_to_elem_size
    from opbuild.deepcompile.nodes import exclude_from_act_offload as exclude_from_act_offload
    from opbuild.deepcompile.nodes import get_activation_node_names as get_activation_node_names
    from opbuild.deepcompile.nodes import get_index_by_graph_id as get_index_by_graph_id
    from opbuild.deepcompile.nodes import get_input_nodes as get_input_nodes
    from opbuild.deepcompile.nodes import get_no_copy_ops as get_no_copy_ops
    from opbuild.deepcompile.nodes import get_param_nodes as get_param_nodes
    from opbuild.deepcompile.nodes import is_comm_op as is_comm_op
    from opbuild.deepcompile.nodes import is_release_node as is_release_node
    from opbuild.deepcompile.nodes import tensor_meta_size as tensor_meta_size
    from opbuild.deepcompile.profiling import add_mem_profile_nodes as add_mem_profile_nodes
    from opbuild.deepcompile.report import Plan as Plan
    from opbuild.deepcompile.report import get_plan as get_plan
    from opbuild.deepcompile.runtime import add_pre_backward_hook as add_pre_backward_hook
    from opbuild.deepcompile.runtime import (
        deepcompile_backward_prologue as deepcompile_backward_prologue,
    )
    from opbuild.deepcompile.runtime import get_deepcompile_handle as get_deepcompile_handle
    from opbuild.deepcompile.runtime import is_backend_inductor as is_backend_inductor
    from opbuild.deepcompile.runtime import is_deepcompile_supported as is_deepcompile_supported
    from opbuild.deepcompile.runtime import log_rank0 as log_rank0
    from opbuild.deepcompile.sharding import no_sync as no_sync
    from opbuild.deepcompile.sharding import shard as shard
    from opbuild.deepcompile.state import full_state_dict as full_state_dict

_NAMES = {
    "BudgetError": "opbuild.deepcompile.errors",
    "NodeValueOffloadHelper": "opbuild.deepcompile.host_values",
    "Plan": "opbuild.deepcompile.report",
    "RankError": "opbuild.deepcompile.errors",
    "TensorOffloadHelper": "opbuild.deepcompile.host_values",
    "add_mem_profile_nodes": "opbuild.deepcompile.profiling",
    "add_pre_backward_hook": "opbuild.deepcompile.runtime",
    "clip_grad_norm_": "opbuild.deepcompile.gradients",
    "count_inflight_values": "opbuild.deepcompile.liveness",
    "deepcompile_backward_prologue": "opbuild.deepcompile.runtime",
    "dtype_to_elem_size": "opbuild.deepcompile.nodes",
    "exclude_from_act_offload": "opbuild.deepcompile.nodes",
    "full_state_dict": "opbuild.deepcompile.state",
    "get_activation_node_names": "opbuild.deepcompile.nodes",
    "get_deepcompile_handle": "opbuild.deepcompile.runtime",
    "get_index_by_graph_id": "opbuild.deepcompile.nodes",
    "get_input_nodes": "opbuild.deepcompile.nodes",
    "get_last_uses": "opbuild.deepcompile.liveness",
    "get_no_copy_ops": "opbuild.deepcompile.nodes",
    "get_param_nodes": "opbuild.deepcompile.nodes",
    "get_plan": "opbuild.deepcompile.report",
    "get_real_uses": "opbuild.deepcompile.liveness",
    "is_backend_inductor": "opbuild.deepcompile.runtime",
    "is_comm_op": "opbuild.deepcompile.nodes",
    "is_deepcompile_supported": "opbuild.deepcompile.runtime",
    "is_release_node": "opbuild.deepcompile.nodes",
    "load_checkpoint": "opbuild.deepcompile.checkpoint",
    "log_rank0": "opbuild.deepcompile.runtime",
    "materialize_fake": "opbuild.deepcompile.host_values",
    "no_sync": "opbuild.deepcompile.sharding",
    "save_checkpoint": "opbuild.deepcompile.checkpoint",
    "shard": "opbuild.deepcompile.sharding",
    "tensor_meta_size": "opbuild.deepcompile.nodes",
}

if not TYPE_CHECKING:
    __all__ = sorted(_NAMES)
    __getattr__, __dir__ = lazy_names(__name__, _NAMES)
