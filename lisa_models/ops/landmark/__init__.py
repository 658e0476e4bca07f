"""Landmark attention: each group of like queries sees its best keys exactly, and clusters for the others."""
