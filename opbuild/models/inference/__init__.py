"""The attention layer, and the steps of a decoder as modules."""
