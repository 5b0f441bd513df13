"""Sharded models under transformers, accelerate, peft and diffusers.

Only `trainer` imports one of them when it is itself imported.
"""
