"""Other engines' layouts."""
