"""DeepCompile's native runtime: the `torch.ops.dc` ops and the handle that steers them."""
