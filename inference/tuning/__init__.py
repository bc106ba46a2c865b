"""How much each step drafts."""
