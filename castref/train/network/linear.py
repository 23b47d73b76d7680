"""The linear map that every matrix of a layer goes through, forward and backward, and the hooks around it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from castref.train.network.hooks import Hook, Product, Site
from castref.train.network.routing import Units
from castref.train.network.sparsity import Sparsifier
from castref.train.ops.activations import Array
from castref.train.ops.plain import Ops
from castref_engine.config import DEAD_GATE, ModelConfig
from castref_engine.tensors import IN_EACH_LAYER

Weights = Mapping[str, Array]  # a layer's tensors, or their gradients, by part


class LayerHooks(NamedTuple):
    """The hooks of one pass through one layer, which act in their order. Arrays here are (N, entries)."""

    hooks: Sequence[Hook] = ()
    layer: int = 0
    length: int = 1  # of a sequence

    def at(self, site: Site) -> list[Hook]:
        return [hook for hook in self.hooks if site in hook.sites]

    def watch(self, site: Site) -> bool:
        """Whether some hook looks at the gradient there."""
        return any(type(hook).gradient is not Hook.gradient for hook in self.at(site))

    def by_sequence(self, x: Array) -> Array:
        return x.reshape(-1, self.length, x.shape[1])

    def values(self, ops: Ops, site: Site, x: Array) -> Array:
        """What the hooks leave of values or of an operand. A `Sparsifier` takes either, which spares a conversion."""
        for hook in self.at(site):
            given = self.by_sequence(x if isinstance(hook, Sparsifier) else ops.wide(x))
            x = hook.values(self.layer, site, given).reshape(x.shape)
        return x

    def block_input(self, ops: Ops, site: Site, normed: Array, residual: Array) -> Array:
        """Show the hooks the start of a block. Returns ``normed``."""
        for hook in self.hooks:
            if type(hook).block_input is not Hook.block_input:
                hook.block_input(self.layer, site, self.by_sequence(ops.wide(normed)), self.by_sequence(residual))
        return normed

    def show_gradient(self, site: Site, gradient: Array) -> None:
        for hook in self.at(site):
            hook.gradient(self.layer, site, self.by_sequence(gradient))

    def backward(self, ops: Ops, site: Site, gradient: Array, left: Array) -> Array:
        """The gradient for the values that came to a site, from that for those that ``left`` it."""
        self.show_gradient(site, gradient)
        return ops.where_live(left, gradient, 0.0) if self.at(site) else gradient

    def activation(self, ops: Ops, config: ModelConfig, g: Array, threshold: Array) -> Array:
        """Pass site G. Returns the gate's pre-activations, with `DEAD_GATE` for each unit that a hook has zeroed."""
        if self._fused_gate() or not self.at(Site.ACTIVATION):
            return g
        gated = self.values(ops, Site.ACTIVATION, ops.activate(config.activation, g, threshold))
        return ops.where_live(gated, g, DEAD_GATE)

    def gate(self, ops: Ops, config: ModelConfig, g: Array, u: Array, threshold: Array) -> tuple[Array, Array, Array]:
        """Pass site P, after `activation`. Returns ``g``, the gated product and the number of the gate's zeros."""
        if sparsifier := self._fused_gate():
            return sparsifier.gate(self.layer, g, u, threshold, self.length)
        hidden, dead = ops.gate(config, g, u, threshold)
        return g, self.values(ops, Site.PRODUCT, hidden), dead

    def _fused_gate(self) -> Sparsifier | None:
        """The model's own thresholds, if nothing else acts at G and P. One kernel then passes both sites."""
        hooks = [hook for hook in self.hooks if Site.ACTIVATION in hook.sites or Site.PRODUCT in hook.sites]
        return hooks[0] if len(hooks) == 1 and isinstance(hooks[0], Sparsifier) else None


NO_HOOKS = LayerHooks()


class _Matmul(NamedTuple):
    """The plain `Product`. It takes operands and (N, entries) arrays too, and can add its result to another."""

    ops: Ops
    input_major: bool
    units: Units
    backward_units: Units

    def forward(self, x: Array, matrix: Array, add_to: Array | None = None) -> Array:
        multiply = self.units.collect if self.input_major else self.units.spread
        return multiply(self._rows(x), matrix, add_to).reshape(*x.shape[:-1], -1)

    def backward(self, d_y: Array, matrix: Array, add_to: Array | None = None) -> Array:
        multiply = self.backward_units.spread if self.input_major else self.backward_units.collect
        return multiply(self._rows(d_y), matrix, add_to).reshape(*d_y.shape[:-1], -1)

    def _rows(self, x: Array) -> Array:
        return self.ops.operand(x.reshape(-1, x.shape[-1]))


class Linear:
    """The linear maps of one pass through a block, with what their backward pass needs.

    It keeps no weights, since frozen ones are in memory for only one layer at a time.
    """

    def __init__(self, ops: Ops, hooks: LayerHooks) -> None:
        self._ops, self.hooks = ops, hooks
        self.inputs: dict[str, Array] = {}  # by part: the (N, inputs) operand that the matrix multiplied
        self._products: dict[str, tuple[Site | None, _Matmul, Product]] = {}

    def forward(
        self,
        w: Weights,
        part: str,
        x: Array,
        site: Site | None = None,
        *,
        experts: Units | None = None,
        residual: Array | None = None,
    ) -> Array:
        """A new array of ``x``, as the hooks at ``site`` leave it, times a matrix, plus any bias and ``residual``."""
        ops, hooks, matrix, bias = self._ops, self.hooks, w[part], w.get(f"{part}_bias")
        x = self.inputs[part] = ops.operand(hooks.values(ops, site, x) if site else x)
        units, input_major = experts or Units(ops), IN_EACH_LAYER[part].by_input
        # A hook sees the gradient for zeroed entries too, and so for the experts that were not taken.
        plain = _Matmul(ops, input_major, units, Units(ops) if input_major and hooks.watch(Site.PRODUCT) else units)
        product: Product = plain
        for hook in hooks.hooks:
            product = hook.product(hooks.layer, part, product)
        self._products[part] = site, plain, product
        if product is not plain:
            y = self._from_wrapper(product.forward(hooks.by_sequence(ops.wide(x)), matrix), residual)
        elif residual is not None:  # the product's own sums then add it
            return plain.forward(x, matrix, ops.copy(residual) if bias is None else residual + bias)
        else:
            y = plain.forward(x, matrix)
        if bias is not None:
            y += bias
        return y

    def backward(self, w: Weights, d_w: Weights, part: str, d_y: Array, further: Array | None = None) -> Array:
        """Add to the gradients of the matrix, unless it is frozen, and of its bias. Returns that for ``x``.

        ``further`` is a gradient for ``inputs[part]`` from its other uses, and may be overwritten.
        """
        ops, x, (site, plain, product) = self._ops, self.inputs[part], self._products[part]
        if f"{part}_bias" in d_w:
            d_w[f"{part}_bias"][...] += ops.wide(d_y).sum(axis=0)
        operand = ops.operand(d_y)
        if part in d_w:
            plain.units.add_outer(*((x, operand) if plain.input_major else (operand, x)), d_w[part])
        if product is plain:
            d_x = plain.backward(operand, w[part], further)
        else:
            d_x = self._from_wrapper(product.backward(self.hooks.by_sequence(ops.wide(d_y)), w[part]), further)
        return self.hooks.backward(ops, site, d_x, x) if site else d_x

    def _from_wrapper(self, result: Array, addend: Array | None) -> Array:
        """A wrapper's result as a new (N, entries) array, since kernels change theirs in place."""
        rows = self._ops.copy(result.reshape(-1, result.shape[-1]))
        if addend is not None:
            rows += addend
        return rows
