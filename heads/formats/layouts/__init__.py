"""Converts each kind of head from and to the way that other projects store it."""
