"""Model cards, and `lisa push`."""
