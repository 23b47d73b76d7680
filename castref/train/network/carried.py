"""What a batch carries from layer to layer."""

from typing import NamedTuple

from castref.train.ops.activations import Array

# (N, entries) arrays that later layers read, or their gradients: keys and values, the layers' own embeddings, and an
# FFN's output that is set aside.
Carried = dict[str, Array]


class Stream(NamedTuple):
    """A batch between two layers. A layer leaves the one that it is given as it is, so that it can run again."""

    x: Array  # (N, D) the residual stream
    length: int  # of a sequence
    carried: Carried
