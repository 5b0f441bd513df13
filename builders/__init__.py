"""Builders of the built-in ops, one package for each back end."""
