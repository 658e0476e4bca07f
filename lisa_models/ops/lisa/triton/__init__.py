"""The fused GPU kernels. `launch` lists them in the order in which they run.

A kernel's argument `L` is a `layer.Layer`. Like every name in capitals it is a compile-time constant, and
none depends on the batch or the image's size. No kernel reads what its own launch writes, no two programs
write one place, and nothing is atomic: so there is nothing to race, and the tuner may repeat any launch.
"""
