"""Reads a target from a GGUF file. Only `model` imports transformers' modelling code."""
