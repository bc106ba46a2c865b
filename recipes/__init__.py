"""Bundled recipes, Accelerate configs and the shipped heads."""
