"""Scaling benchmarks: `measure` times one team, `sweep` runs the teams, and `show` presents the rows."""
