"""Holds what only a CUDA device needs: graphs, and the loading that checks and sizes them."""
