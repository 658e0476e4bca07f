"""Likeness and speed of two models: `lisa compare`, and the report of a conversion."""
