"""Tensor operations other than attention, in the form that each device runs fastest."""
