"""LiSA: a short random walk over the tokens, blended with local attention."""
