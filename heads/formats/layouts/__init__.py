"""How other projects store each kind of head."""
