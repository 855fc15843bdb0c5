"""Everything that depends on the device or on a kernel library's quirks."""
