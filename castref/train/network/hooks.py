"""The sites in a layer where values may be measured or zeroed, and the hooks that do so."""

from collections.abc import Collection, Sequence
from enum import Enum
from typing import NamedTuple

from castref.train.ops.activations import Array
from castref.train.ops.plain import Ops
from castref_engine.config import DEAD_GATE, ModelConfig


class Site(Enum):
    """In the order in which a layer passes them."""

    ATTENTION_INPUT = "A"  # after its norm; `qkv` reads it
    ATTENTION_OUTPUT = "O"  # `attention_out` reads it
    FFN_INPUT = "U"  # after its norm; `up` reads it, and so does a router
    GATE_INPUT = "X"  # the same values, as the gate alone reads them
    ACTIVATION = "G"  # the gate's output
    PRODUCT = "P"  # the gated product; `down` reads it


class Hook:
    """Override either method. Arrays are (B, T, entries), in the float type of the operations."""

    sites: Collection[Site] = ()  # where the methods are called

    def values(self, layer: int, site: Site, values: Array) -> Array:
        """Return the values, or a copy with some of them zeroed. No gradient passes through a zero."""
        return values

    def gradient(self, layer: int, site: Site, gradient: Array) -> None:
        """See the gradient for the values that left the site, for zeroed entries too."""


class LayerHooks(NamedTuple):
    """The hooks of one pass through one layer, which act in their order."""

    hooks: Sequence[Hook] = ()
    layer: int = 0
    length: int = 1  # of a sequence

    def wants(self, site: Site) -> bool:
        return any(site in hook.sites for hook in self.hooks)

    def watches(self, site: Site) -> bool:
        """Whether some hook looks at the gradient there."""
        return any(site in hook.sites and type(hook).gradient is not Hook.gradient for hook in self.hooks)

    def values(self, site: Site, values: Array) -> Array:
        """What the hooks leave of (N, entries) values."""
        shaped = values.reshape(-1, self.length, values.shape[1])
        for hook in self.hooks:
            if site in hook.sites:
                shaped = hook.values(self.layer, site, shaped)
        return shaped.reshape(values.shape)

    def operand(self, ops: Ops, site: Site, operand: Array) -> Array:
        """Like `values`, for an array in the type that products take."""
        return ops.operand(self.values(site, ops.wide(operand))) if self.wants(site) else operand

    def gate(self, ops: Ops, config: ModelConfig, g: Array, u: Array, threshold: Array) -> tuple[Array, Array, Array]:
        """What the hooks leave of ``g`` and of the gated product, and the number of the gate's zeros."""
        if self.wants(Site.ACTIVATION):  # the fused gate and its backward then see a zeroed unit as a dead one
            gated = self.values(Site.ACTIVATION, ops.activate(config.activation, g, threshold))
            g = ops.where_live(gated, g, DEAD_GATE)
        hidden, dead = ops.gate(config, g, u, threshold)
        return g, self.operand(ops, Site.PRODUCT, hidden), dead

    def show_gradient(self, site: Site, gradient: Array) -> None:
        for hook in self.hooks:
            if site in hook.sites:
                hook.gradient(self.layer, site, gradient.reshape(-1, self.length, gradient.shape[1]))

    def backward(self, ops: Ops, site: Site, gradient: Array, operand: Array) -> Array:
        """The gradient for what came to a site, from that for the ``operand`` that left it."""
        if not self.wants(site):
            return gradient
        self.show_gradient(site, gradient)
        return ops.where_live(ops.wide(operand), gradient, 0.0)


NO_HOOKS = LayerHooks()
