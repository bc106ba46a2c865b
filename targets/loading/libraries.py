"""Imports the parts of transformers that every start needs, for a program that wants them early."""

from transformers import GenerationConfig, PreTrainedTokenizerFast

__all__ = ["GenerationConfig", "PreTrainedTokenizerFast"]
