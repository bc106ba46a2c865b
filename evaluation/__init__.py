"""Measuring: benchmark, audit and held-out τ. Private."""
