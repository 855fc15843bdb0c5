"""Scaling benchmarks: `measure` times one executor, `sweep` runs the executors, and `show` presents the rows."""
