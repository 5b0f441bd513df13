"""The device code. Only Triton's compiler imports it, so it imports nothing of opbuild or torch."""
