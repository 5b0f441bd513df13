"""`opbuild.op`: a torch op from an annotated reference function and its kernels' sources."""
