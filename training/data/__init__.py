"""From users' files, or from nothing, to examples with the target's states."""
