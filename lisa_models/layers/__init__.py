"""Attention layers. Each takes `(x, grid)`: tokens `(batch, n, C)` and the height and width of their grid."""
