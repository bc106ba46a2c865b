"""Plumbing that every other folder uses: errors, files, hub names, the console and config schemas."""
