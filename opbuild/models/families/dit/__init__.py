"""Diffusion transformers: one file a family, and the pieces of a block that they share.

Every piece takes the transformer op. Given None, it does the stock code's operations in plain
torch, which is how a block goes on trial against a release that has not been checked.
"""
