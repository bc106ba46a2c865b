"""Makes training examples with the target's hidden states, from users' files or from nothing."""
