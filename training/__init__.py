"""Distils a head from a frozen target. It is private: use `drafthead train`."""
