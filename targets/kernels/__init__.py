"""The operations that run faster than torch's own."""
