"""The pages that hold KV: on the device, in host memory, and in files."""
