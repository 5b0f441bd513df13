"""Turning a model into a sharded one, and driving its passes."""
