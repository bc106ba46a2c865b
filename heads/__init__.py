"""Draft heads: one file for each kind, and their checkpoint. Private."""
