"""The `torch.compile` backend: AOTAutograd with our passes around the partitioner."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from opbuild import _torch
from opbuild.deepcompile.helpers.nodes import get_input_nodes
from opbuild.deepcompile.passes.collectives import chain, lower_gathers, lower_gradients
from opbuild.deepcompile.passes.editing import (
    GATHER,
    SCATTER,
    add_call,
    argument,
    calls,
    first_step,
)
from opbuild.deepcompile.passes.offload import add_offload
from opbuild.deepcompile.passes.prefetch import add_prefetch
from opbuild.deepcompile.passes.recompute import (
    merge_gathers,
    refuse_writes,
    returned_weights,
    tag_weights,
)
from opbuild.deepcompile.passes.verify import verify
from opbuild.deepcompile.planning.footprint import Footprint, measure
from opbuild.deepcompile.runtime import is_backend_inductor
from opbuild.deepcompile.sharding import graph_ops
from opbuild.deepcompile.sharding.lost_writes import mark_gathered
from opbuild.deepcompile.sharding.registry import locate
from opbuild.deepcompile.sharding.startup import rare_collections

_INDUCTOR = {
    # The runtime may still hold a buffer that is dead to inductor: a kept weight, an activation.
    "allow_buffer_reuse": False,
    "inplace_buffers": False,
    # These would move gathers back to their first use, and memory away from the estimate.
    "reorder_for_peak_memory": False,
    "reorder_for_locality": False,
    # Either would capture or fold weights that are gathered anew on each call.
    "triton.cudagraphs": False,
    "freezing": False,
    # It would compile each element-wise kernel twice, and time both on memory outside the plan.
    "triton.autotune_pointwise": False,
}
_AUTOGRAD = {
    # A hit would skip the partitioner, where footprints come from. Inductor's cache still works.
    "enable_autograd_cache": False,
    "enable_remote_autograd_cache": False,
    "donated_buffer": False,
}


@dataclass(frozen=True)
class Backend:
    """Equal settings give equal backends, so dynamo shares graphs between layers and models."""

    compiler: str
    device: torch.device
    bucket_bytes: int
    offloads: bool

    def __call__(self, module: GraphModule, inputs: Sequence[Any]) -> Any:
        refuse_writes(module.graph)
        returned = returned_weights(module.graph)
        compiled = self._compile(module, inputs)
        return functools.partial(_watching, compiled, returned) if returned else compiled

    def _compile(self, module: GraphModule, inputs: Sequence[Any]) -> Any:
        reason = getattr(module, "compile_subgraph_reason", None)
        lowering = _Lowering(self, ends_call=not getattr(reason, "graph_break", False))
        fuses = is_backend_inductor(self.compiler)
        # Within a budget, a GEMM's element-wise input is made again by a kernel that runs anyway.
        frugal = {"ban_recompute_materialized_backward": False} if fuses and self.offloads else {}
        with _torch.patch_functorch_config(_AUTOGRAD | frugal):
            if fuses:
                return _compile_with_inductor(module, inputs, lowering)
            return _torch.aot_autograd(
                fw_compiler=_boxed,
                inference_compiler=lambda graph, _: _boxed(lowering.inference(graph), ()),
                partition_fn=lowering,
                keep_inference_input_mutations=True,
            )(module, inputs)


def _watching(compiled: Callable[..., Any], returned: dict[int, int], *inputs: Any) -> Any:
    """A graph break hands weights to eager code, whose writes would be lost."""
    outputs = compiled(*inputs)
    for position, shard in returned.items():
        engine, index = locate(inputs[shard])
        engine.lost_writes.watch(engine.params[index].name, outputs[position])
        mark_gathered(outputs[position], engine.params[index].parameter)
    return outputs


def _donate_nothing() -> None:
    """Left unsaid, autograd takes buffers to be donated, and refuses retain_graph=True."""
    context = _torch.TracingContext.try_get()
    if context is not None and context.fw_metadata is not None:
        context.fw_metadata.bw_donated_idxs = []


def _compile_with_inductor(module: GraphModule, inputs: Sequence[Any], lowering: _Lowering) -> Any:
    def inner(graph: GraphModule, example: Sequence[Any], **options: Any) -> Any:
        _donate_nothing()
        if options.get("is_inference"):
            lowering.inference(graph)
        with rare_collections():  # a backward graph is compiled when it first runs
            return _torch.compile_fx_inner(graph, example, **options)

    patches = {**_INDUCTOR, "custom_partitioner_fn": lowering}
    return _torch.compile_fx(module, inputs, inner_compile=inner, config_patches=patches)


def _boxed(module: GraphModule, _: Sequence[Any]) -> Callable[[list[Any]], Any]:
    """Run a graph as it is, with each input freed after its last use."""
    _donate_nothing()
    module.graph.set_codegen(_torch.BoxedCodeGen())
    module.recompile()
    run = functools.partial(module.forward)
    run._boxed_call = True  # type: ignore[attr-defined]
    return run


class _Lowering(_torch.CustomPartitionerFn):  # type: ignore[misc]
    def __init__(self, backend: Backend, ends_call: bool) -> None:
        self.backend, self.ends_call = backend, ends_call

    def uuid(self) -> str:
        # Inductor's cache key holds the lowered graph, which says all that the passes did.
        return "opbuild.deepcompile"

    def __call__(
        self, gm: GraphModule, joint_inputs: Sequence[object], **options: Any
    ) -> tuple[GraphModule, GraphModule]:
        merge_gathers(gm.graph)
        tag_weights(gm.graph)
        forward, backward = _torch.min_cut_partition(gm, joint_inputs, **options)
        self._lower(forward.graph, backward.graph, options["num_fwd_outputs"])
        forward.recompile()
        backward.recompile()
        return forward, backward

    def inference(self, module: GraphModule) -> GraphModule:
        merge_gathers(module.graph)
        outputs: Any = module.graph.output_node().args[0]
        self._lower(module.graph, None, len(outputs))
        module.recompile()
        return module

    def _lower(self, forward: Graph, backward: Graph | None, outputs: int) -> None:
        backend = self.backend
        graphs = [forward, backward] if backward else [forward]
        names = dict.fromkeys(
            argument(node, index).name
            for graph in graphs
            for op, index in ((GATHER, 0), (SCATTER, 1))
            for node in calls(graph, op)
        )
        inputs = {node.name: node for node in get_input_nodes(forward)}
        shards = [inputs[name] for name in names]
        symbols = [n for n in inputs.values() if isinstance(n.meta.get("val"), torch.SymInt)]

        for graph in graphs:
            lower_gradients(graph)
            lower_gathers(graph, backend.bucket_bytes)
            add_prefetch(graph)
        if backward and backend.offloads:
            add_offload(forward, backward, outputs, backend.device)

        footprint = Footprint(self.ends_call, symbols=[n.meta["val"].node.expr for n in symbols])
        fuses = is_backend_inductor(backend.compiler)
        measure(forward, backward, footprint, shards, outputs, backend.device, fuses)
        key = graph_ops.remember(footprint)
        self._enter(forward, key, shards, symbols, backward=False)
        if backward:
            saved = {node.name: node for node in get_input_nodes(backward)}
            self._enter(backward, key, [saved.get(name) for name in names], [], backward=True)
        for graph in graphs:
            verify(graph)

    def _enter(
        self,
        graph: Graph,
        key: str,
        shards: Sequence[Node | None],
        symbols: list[Node],
        backward: bool,
    ) -> None:
        slots = [slot for slot, shard in enumerate(shards) if shard is not None]
        if backward and not slots:
            return
        present = [shards[slot] for slot in slots]
        op = torch.ops.opbuild_dc.enter.default
        token = add_call(
            first_step(graph), op, key, backward, present, slots, symbols, self.backend.device
        )
        chain(graph, token)
        for node in calls(graph, "dc::offload_tensor"):
            node.update_arg(2, token)
