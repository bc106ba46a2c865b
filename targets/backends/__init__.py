"""The ways to run a target over requests: prefill, verify a draft, commit."""
