"""Targets whose matrices stay in their mapped files, so that the CPU kernel has the only copy."""
