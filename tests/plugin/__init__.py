"""Accelerators, their discovery and the conformance kit."""
