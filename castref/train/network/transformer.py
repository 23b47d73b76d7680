"""The whole transformer: its forward pass, and the gradient of a loss through it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from castref.data.loss_mask import token_ids
from castref.train.losses import Loss, Term
from castref.train.network import layers
from castref.train.network.frozen import FrozenWeights, StoredRows
from castref.train.network.hooks import Hook
from castref.train.network.linear import LayerHooks
from castref.train.network.parameters import Parameters, Views
from castref.train.ops.activations import Array, activate, soft_cap, soft_cap_slope
from castref.train.ops.plain import Ops
from castref_engine import rope
from castref_engine.config import ModelConfig

ThresholdRule = Callable[[int, Array], Array]  # (layer, the gate's pre-activations) to its thresholds


class Pass(NamedTuple):
    """What a forward pass leaves."""

    residuals: list[Array]  # (N, D): the embeddings, then the stream after each layer
    thresholds: list[Array]
    dead: list[Array]  # for each layer, the number of zeros that its gate gave
    gates: list[Array]  # and of its outputs; in a mixture, both count only the experts taken
    saved: list[tuple[layers.AttentionPass, layers.FeedForwardPass]]  # empty unless asked for


Weights = TypeVar("Weights", Parameters, FrozenWeights)


class Network(Generic[Weights]):
    """A model's layers, with any thresholds that it has. It uses the full head, also if there is a low-bit one."""

    def __init__(self, parameters: Weights) -> None:
        self.parameters: Weights = parameters
        self.ops: Ops = parameters.ops
        self.config: ModelConfig = parameters.config
        self.hooks: Sequence[Hook] = ()  # of every pass, before those that it is given
        self._ropes = rope.Tables.of(self.config)
        self._rotations: dict[tuple[int, int, bool], Array] = {}

    def rotations(self, layer: int, length: int) -> Array:
        """(T, head_dim) RoPE's cosines and sines.

        Tables come in powers of two, so that they stay few. None is dropped, since a recorded graph may point to it.
        """
        kind, rows, long = key = self._ropes.kinds[layer], 1 << (length - 1).bit_length(), self.config.is_long(length)
        if key not in self._rotations:
            table = self._ropes.rotations(kind, np.arange(rows), long)
            self._rotations[key] = self.ops.xp.asarray(table, self.ops.dtype)
        return self._rotations[key][:length]

    def embed(self, tokens: Array) -> Array:
        """The (N, D) residual stream that (B, T) tokens start with. They may carry a loss mask."""
        config, w = self.config, self.parameters.working
        x = self.ops.wide(w["embedding"][token_ids(tokens).ravel()])
        if config.embedding_scale != 1:
            x = x * config.embedding_scale
        if config.learned_positions:
            x = (x.reshape(*tokens.shape, -1) + self.ops.wide(w["positions"][: tokens.shape[1]])).reshape(x.shape)
        return x

    def threshold(self, layer: int) -> Array:
        """The stored thresholds of a layer's activation."""
        return self.parameters.thresholds[layer, : self.config.layers[layer].d_ff]

    def forward(
        self, tokens: Array, rule: ThresholdRule | None = None, *, save: bool = False, hooks: Sequence[Hook] = ()
    ) -> Pass:
        """Run (B, T) tokens, with the stored thresholds unless a rule sets others."""
        rule = rule or (lambda layer, g: self.threshold(layer))
        result = Pass([self.embed(tokens)], [], [], [], [])
        for layer in range(self.config.n_layers):
            x, attention, ffn = self.layer(layer, result.residuals[-1], tokens.shape[1], partial(rule, layer), hooks)
            result.residuals.append(x)
            result.thresholds.append(ffn.threshold)
            result.dead.append(ffn.dead)
            result.gates.append(ffn.gates)
            if save:
                result.saved.append((attention, ffn))
        return result

    def last_residual(self, tokens: Array, hooks: Sequence[Hook] = ()) -> Array:
        """The (N, D) residual stream that (B, T) tokens leave after the last layer. No earlier one is kept."""
        x = self.embed(tokens)
        for layer in range(self.config.n_layers):
            x = self.layer(layer, x, tokens.shape[1], layers.fixed(self.threshold(layer)), hooks)[0]
        return x

    def logits(self, x: Array) -> Iterator[Array]:
        """The logits of rows of the last residual, in pieces, since they are by far the largest array."""
        size = self.ops.head_tokens
        return (self.head(x[start : start + size])[0] for start in range(0, len(x), size))

    def residuals(self, batches: Iterable[np.ndarray]) -> Iterator[list[Array]]:
        """For each batch of (B, T + 1) tokens, the stream after each layer."""
        return (self.forward(self.ops.xp.asarray(batch[:, :-1])).residuals[1:] for batch in batches)

    def layer(
        self, layer: int, x: Array, length: int, threshold_for: Callable[[Array], Array], hooks: Sequence[Hook] = ()
    ) -> tuple[Array, layers.AttentionPass, layers.FeedForwardPass]:
        """Run one layer on the (N, D) residual stream of sequences of that length."""
        x, attention = self.attend(layer, x, length, hooks)
        w, layer_hooks = self.parameters.layer(layer), self._hooks(layer, length, hooks)
        x, ffn = layers.feed_forward(self.ops, self.config.layers[layer], w, x, threshold_for, layer_hooks)
        return x, attention, ffn

    def attend(
        self, layer: int, x: Array, length: int, hooks: Sequence[Hook] = ()
    ) -> tuple[Array, layers.AttentionPass]:
        """Run the first half of a layer, its attention, on sequences of that length."""
        self.ops.expect_shape(len(x), length)
        w, layer_hooks = self.parameters.layer(layer), self._hooks(layer, length, hooks)
        rotations, window = self.rotations(layer, length), self.config.window(layer)
        return layers.attention_forward(self.ops, self.config, w, x, rotations, window, layer_hooks)

    def _hooks(self, layer: int, length: int, hooks: Sequence[Hook]) -> LayerHooks:
        return LayerHooks([self.parameters.sparsifier, *self.hooks, *hooks], layer, length)

    def final_norm(self, x: Array) -> Array:
        return layers.norm(self.ops, self.config, self.parameters.working, "final_norm", x)

    def head(self, x: Array) -> tuple[Array, Array]:
        """The logits of rows of the last residual, and those rows after the final norm."""
        config, normed = self.config, self.final_norm(x)
        head = self.parameters.working[config.head_name]
        scores = head.spread(normed) if isinstance(head, StoredRows) else self.ops.matmul(normed, head.T)
        if config.logit_scale != 1:
            scores *= config.logit_scale
        return soft_cap(scores, config.logit_cap), normed

    def add_gradient(
        self,
        sequences: Array,
        losses: Sequence[Loss],
        gradient: Views,
        teacher: "Network | None" = None,
        rule: ThresholdRule | None = None,
        costs: Array | None = None,
        *,
        recompute: bool = False,
        hooks: Sequence[Hook] = (),
    ) -> tuple[Array, Pass]:
        """Add to ``gradient`` that of the loss summed over (B, T + 1) tokens, and return that sum.

        With ``recompute``, each layer runs forward again instead of being kept, which saves memory.
        ``costs``, (layers, widest H), is added to as in `Ops.add_unit_costs`.
        """
        ops, count = self.ops, self.config.n_layers
        tokens, length = token_ids(sequences[:, :-1]), sequences.shape[1] - 1
        targets = teacher.forward(tokens).residuals if teacher else [None] * (count + 1)
        run = self.forward(tokens, rule, save=not recompute, hooks=hooks)
        values: list[Array] = []
        d_x = self._head_backward(
            run.residuals[-1], sequences[:, 1:].ravel(), losses, gradient, teacher, targets[-1], values
        )
        penalised = any(type(loss).on_gate is not Loss.on_gate for loss in losses)
        for layer in reversed(range(count)):
            config = self.config.layers[layer]
            w, d_w, after = self.parameters.layer(layer), gradient.layer(layer), run.residuals[layer + 1]
            terms = (loss.on_residual(ops, layer, count, after, targets[layer + 1]) for loss in losses)
            d_x = _add_terms(ops, terms, values, d_x)
            if recompute:
                _, attention, ffn = self.layer(
                    layer, run.residuals[layer], length, layers.fixed(run.thresholds[layer]), hooks
                )
            else:
                attention, ffn = run.saved.pop()
            d_gated = d_logits = None
            if penalised:
                gated = activate(config.activation, ffn.g, ffn.threshold)
                d_gated = _add_terms(ops, (loss.on_gate(ops, layer, count, gated) for loss in losses), values)
            if ffn.routed:
                logits, weights = (part.reshape(len(sequences), length, -1) for part in ffn.routed[:2])
                d_logits = _add_terms(
                    ops, (loss.on_router(ops, layer, count, logits, weights) for loss in losses), values
                )
                d_logits = None if d_logits is None else d_logits.reshape(ffn.routed.logits.shape)
            d_hidden = layers.feed_forward_backward(ops, config, w, d_w, ffn, d_x, d_gated, d_logits)
            if costs is not None:
                ops.add_unit_costs(config, d_hidden, ffn.u, costs[layer, : config.d_ff])
            layers.attention_backward(ops, config, w, d_w, attention, d_x, self.rotations(layer, length))
            gradient.finish_layer(layer)
        if "positions" in gradient:
            gradient["positions"][:length] += d_x.reshape(*tokens.shape, -1).sum(axis=0)
        if "embedding" in gradient:
            ops.xp.add.at(gradient["embedding"], tokens.ravel(), d_x * self.config.embedding_scale)
        return sum(values, ops.xp.zeros((), ops.dtype)), run

    def _head_backward(
        self,
        x: Array,
        targets: Array,
        losses: Sequence[Loss],
        gradient: Views,
        teacher: "Network | None",
        teacher_x: Array,
        values: list[Array],
    ) -> Array:
        """The gradient for the last residual. Logits are by far the largest array, so they come in chunks."""
        ops, config, w, head = self.ops, self.config, self.parameters.working, self.config.head_name
        d_x = ops.xp.zeros_like(x)
        for start in range(0, len(x), ops.head_tokens):
            rows = slice(start, start + ops.head_tokens)
            logits, normed = self.head(x[rows])
            theirs = teacher.head(teacher_x[rows])[0] if teacher else None
            d_logits = _add_terms(ops, (loss.on_logits(ops, logits, targets[rows], theirs) for loss in losses), values)
            if d_logits is None:
                break
            if config.logit_cap:
                d_logits = d_logits * soft_cap_slope(logits, config.logit_cap)
            d_logits = ops.operand(d_logits if config.logit_scale == 1 else d_logits * config.logit_scale)
            if head in gradient:
                ops.matmul(d_logits.T, normed, gradient[head])
            d_normed = w[head].collect(d_logits) if isinstance(w[head], StoredRows) else ops.matmul(d_logits, w[head])
            layers.norm_backward(ops, config, w, gradient, "final_norm", d_normed, x[rows], d_x[rows])
        return d_x


def _add_terms(ops: Ops, terms: Iterable[Term | None], values: list[Array], total: Array | None = None) -> Array | None:
    """Append the terms' values to ``values``, and return ``total`` plus their gradients."""
    for value, gradient in filter(None, terms):
        values.append(value)
        total = gradient if total is None else ops.add(total, gradient)
    return total
