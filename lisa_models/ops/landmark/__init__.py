"""Landmark attention: softmax over a window of keys, and over the means of clusters for all the others."""
