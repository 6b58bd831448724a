"""Kernels without dropout, for the few layers of nets in which ATen was the bottleneck."""
