"""`lisa bench`: LiSA and its rivals, timed in turns."""
