"""Stock optimizers and gradient clipping on shards."""
