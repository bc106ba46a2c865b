"""What proposes tokens, and what builds them into a tree."""
