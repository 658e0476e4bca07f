"""Looking at models: what they cost and how fast they run."""
