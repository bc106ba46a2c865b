"""Reads users' files into rows of one shape."""
