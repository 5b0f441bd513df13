"""The cache and bundle format: keys, lookup, publishing, trust, locks and pruning."""
