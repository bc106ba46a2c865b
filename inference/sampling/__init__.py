"""Turns logits into tokens: settings, noise, logprobs and grammars."""
