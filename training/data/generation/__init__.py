"""Has the target write training examples."""
