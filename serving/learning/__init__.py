"""The server's side of `--learn`."""
