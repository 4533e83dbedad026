"""Put the Z of an observed energy into its model's graph, where it can be summed or integrated."""
