"""Targets whose matrices stay in their mapped files, so that the CPU kernel holds the only copy in memory."""
