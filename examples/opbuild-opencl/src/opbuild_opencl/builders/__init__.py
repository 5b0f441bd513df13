"""The OpenCL builders. Ops that have none here run in portable PyTorch."""
