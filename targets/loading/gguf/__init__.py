"""Reads a target and its tokenizer from a GGUF file."""
