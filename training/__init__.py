"""Distilling a head from a frozen target. Private: use `drafthead train`."""
