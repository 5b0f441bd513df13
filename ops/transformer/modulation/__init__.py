"""Many linear layers of one short input in one launch, for compute capability 8.0 and later."""
