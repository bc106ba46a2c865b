"""Writes a head in another project's layout."""
