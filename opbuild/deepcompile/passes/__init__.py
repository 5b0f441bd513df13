"""The graph passes. Each edits FX graphs, and reads nothing else but its arguments.

In order: `recompute` on the joint graph; then, on the forward and backward graphs, `collectives`,
`prefetch`, `offload` and `verify`. No pass decides anything that depends on memory: prefetching,
keeping and offloading are switches in the runtime, which ranks set together. So graphs that were
compiled for different shapes still issue the same collectives in the same order.
"""
