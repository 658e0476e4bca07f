"""`lisa export`. `write.py` is the place to start."""
