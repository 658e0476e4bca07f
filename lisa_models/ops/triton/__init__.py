"""The fused GPU kernels. `launch` lists them in the order in which they run.

Kernel arguments in capitals are compile-time constants; none depends on the image's size. `features` is
`(batch, n, 2C)`, φ(q) beside φ(k), and its dtype is that of the matrix products' operands.
"""
