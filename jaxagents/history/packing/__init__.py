"""Episodes in the order of PyTorch's `PackedSequence`."""
