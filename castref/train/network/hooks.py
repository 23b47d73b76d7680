"""Hooks, which measure or change a layer's activations and matrix products as the network runs."""

from collections.abc import Collection
from enum import Enum
from typing import Protocol

from castref.train.ops.activations import Array


class Site(Enum):
    """A place where activations may be sparsified, in the order in which a layer passes them."""

    ATTENTION_INPUT = "A"  # after its norm; the input of `qkv`
    ATTENTION_OUTPUT = "O"  # the input of `attention_out`
    FFN_INPUT = "U"  # after its norm; the input of `up`, and of a router
    GATE_INPUT = "X"  # the same values, as the input of the gate alone
    ACTIVATION = "G"  # the gate's output; it is known before `up` is multiplied
    PRODUCT = "P"  # the gated product; the input of `down`


class Product(Protocol):
    """One multiplication by a layer's matrix, without its bias. In a mixture, it covers the experts taken.

    ``matrix`` is an operand with the shape that `ModelConfig.tensors` gives it. Other arrays are (B, T, entries).
    Arguments must not be changed, and must be copied to be kept.
    """

    def forward(self, x: Array, matrix: Array) -> Array:
        """The output for an input."""

    def backward(self, d_y: Array, matrix: Array) -> Array:
        """The gradient for the input of the latest `forward`, from that for its output."""


class Hook:
    """Override any of the methods. Arrays are (B, T, entries), in the float type of the operations.

    A pass that recomputes its layers calls all but `gradient` again, just before each layer's backward pass.
    """

    sites: Collection[Site] = ()  # where `values` and `gradient` are called

    def block_input(self, layer: int, site: Site, normed: Array, residual: Array) -> None:
        """See a block's input after and before its norm, ahead of its first site: `ATTENTION_INPUT` or `FFN_INPUT`."""

    def values(self, layer: int, site: Site, values: Array) -> Array:
        """Return the values, or a copy with some of them zeroed. No gradient passes through a zero."""
        return values

    def gradient(self, layer: int, site: Site, gradient: Array) -> None:
        """See the gradient for the values that left the site, for zeroed entries too."""

    def product(self, layer: int, part: str, inner: Product) -> Product:
        """The product to use for a matrix such as "up": ``inner``, or a new object that wraps it.

        It is asked for once the sites before that matrix have been passed. A wrapper may call ``inner`` any number of
        times, with other inputs and matrices, and keep what its `backward` needs. The matrix's own gradient stays that
        of the plain product: a straight-through estimate.
        """
        return inner
