"""The attention kernels, each behind one contract and proven against a plain reference."""
