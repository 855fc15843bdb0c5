"""Everything that crosses between ranks. The only user of torch.distributed."""
