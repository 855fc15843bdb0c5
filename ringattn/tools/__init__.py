"""Benchmarks, evaluations and the planner."""
