"""Knows what each serving engine can run, and how to launch it."""
