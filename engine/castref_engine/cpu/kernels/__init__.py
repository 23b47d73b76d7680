"""The decoder's kernels, from the reading of a weight format up to attention, the FFN and the head."""
