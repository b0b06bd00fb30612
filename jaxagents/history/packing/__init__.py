"""Episodes in the order of PyTorch's `PackedSequence`."""

from jaxagents.history.packing.pack import pack_history as pack_history  # Pickles name it here.
