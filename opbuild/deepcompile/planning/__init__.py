"""How much memory a step takes, and what to prefetch, keep and offload within a budget."""
