"""Attention over a ring: who owns which positions, which queries meet which keys, and the kernels."""
