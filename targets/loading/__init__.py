"""Loads a target from a hub id, a folder, a GGUF file or a model object."""
