"""Trains a served head on its traffic, for `serve --learn`."""
