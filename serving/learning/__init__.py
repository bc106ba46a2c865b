"""Records the server's traffic for `--learn`, and swaps in the heads that it gives."""
