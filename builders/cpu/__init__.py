"""Builders for the host's processor."""
