"""What a mask is, on any device: keys, the stream, ratios, packing, and its place in a tensor or a shard."""
