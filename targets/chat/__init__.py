"""Turns prompts and conversations into tokens, with the target's chat template."""
