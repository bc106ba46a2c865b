"""From the target's logits to accepted tokens."""
