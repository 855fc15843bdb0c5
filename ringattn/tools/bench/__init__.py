"""Scaling benchmarks: `measure` times one ring, `sweep` runs each size of ring, `show` presents the rows."""
