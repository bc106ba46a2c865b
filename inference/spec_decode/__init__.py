"""Speculative decoding: drafters, tree builders, acceptance rules and the tuner."""
