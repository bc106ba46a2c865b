"""Describes a model's architecture."""
