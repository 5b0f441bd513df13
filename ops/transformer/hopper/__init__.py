"""Several linear layers and their epilogues in one launch, for compute capability 9.0."""
