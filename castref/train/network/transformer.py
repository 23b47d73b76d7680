"""The whole transformer: its forward pass, and the gradient of a loss through it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from castref.data.loss_mask import token_ids
from castref.train.losses import Loss, Term
from castref.train.network import embeddings, layers, mixers, norms
from castref.train.network.carried import Carried, Stream
from castref.train.network.frozen import FrozenWeights, StoredRows
from castref.train.network.hooks import Hook
from castref.train.network.linear import LayerHooks
from castref.train.network.parameters import Parameters, Views
from castref.train.ops.activations import Array, activate, soft_cap, soft_cap_slope
from castref.train.ops.plain import Ops
from castref_engine import rope
from castref_engine.config import ModelConfig

ThresholdRule = Callable[[int, Array], Array]  # (layer, the gate's pre-activations) to its thresholds


class LayerPass(NamedTuple):
    """What a layer keeps for its backward pass."""

    mixer: mixers.MixerPass | None
    ffn: layers.FeedForwardPass
    embedding: embeddings.EmbeddingPass | None
    unscaled: Array  # (N, D) the stream before any scale of the layer

    @property
    def inputs(self) -> dict[str, Array]:
        """The operand that each matrix multiplied, by its part."""
        blocks = self.mixer, self.ffn, self.embedding
        return {part: x for block in blocks if block for part, x in block.linear.inputs.items()}


class Pass(NamedTuple):
    """What a forward pass leaves."""

    streams: list[Stream]  # the embeddings, then the stream after each layer
    thresholds: list[Array]
    dead: list[Array]  # for each layer, the number of zeros that its gate gave
    gates: list[Array]  # and of its outputs; in a mixture, both count only the experts taken
    saved: list[LayerPass]  # empty unless asked for

    @property
    def residuals(self) -> list[Array]:
        return [stream.x for stream in self.streams]


Weights = TypeVar("Weights", Parameters, FrozenWeights)


class Network(Generic[Weights]):
    """A model's layers, with any thresholds that it has. It uses the full head, also if there is a low-bit one."""

    def __init__(self, parameters: Weights) -> None:
        self.parameters: Weights = parameters
        self.ops: Ops = parameters.ops
        self.config: ModelConfig = parameters.config
        self.hooks: Sequence[Hook] = ()  # of every pass, before those that it is given
        self._ropes = rope.Tables.of(self.config)
        self._rotations: dict[tuple[int, int, int, bool], Array] = {}
        self._shared: dict[int, str] = {}  # as `mixers.Place.shared`
        for layer, own in enumerate(self.config.layers):
            if own.mixer == "shared_kv":
                source = self.config.kv_source(layer)
                self._shared[layer] = self._shared[source] = f"keys and values {source}"

    def rotations(self, layer: int, length: int) -> Array:
        """(T, head_dim) RoPE's cosines and sines.

        Tables come in powers of two, so that they stay few. None is dropped, since a recorded graph may point to it.
        """
        run, rows, long = self._ropes.runs[layer], 1 << (length - 1).bit_length(), self.config.is_long(length)
        if (key := (run.start, run.stop, rows, long)) not in self._rotations:
            table = self._ropes.rotations(layer, np.arange(rows), long)
            self._rotations[key] = self.ops.xp.asarray(table, self.ops.dtype)
        return self._rotations[key][:length]

    def embed(self, tokens: Array) -> Stream:
        """The stream that (B, T) tokens start with. They may carry a loss mask."""
        config, w, ids = self.config, self.parameters.working, token_ids(tokens).ravel()
        x = self.ops.wide(w["embedding"][ids])
        if config.embedding_scale != 1:
            x = x * config.embedding_scale
        if config.learned_positions:
            x = (x.reshape(*tokens.shape, -1) + self.ops.wide(w["positions"][: tokens.shape[1]])).reshape(x.shape)
        return Stream(x, tokens.shape[1], embeddings.embed(self.ops, config, w, ids, x))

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
            stream, saved = self.layer(layer, result.streams[-1], partial(rule, layer), hooks)
            result.streams.append(stream)
            result.thresholds.append(saved.ffn.threshold)
            result.dead.append(saved.ffn.dead)
            result.gates.append(saved.ffn.gates)
            if save:
                result.saved.append(saved)
        return result

    def last_residual(self, tokens: Array, hooks: Sequence[Hook] = ()) -> Array:
        """The (N, D) residual stream that (B, T) tokens leave after the last layer. No earlier one is kept."""
        stream = self.embed(tokens)
        for layer in range(self.config.n_layers):
            stream = self.layer(layer, stream, hooks=hooks)[0]
        return stream.x

    def logits(self, x: Array) -> Iterator[Array]:
        """The logits of rows of the last residual, in pieces, since they are by far the largest array."""
        size = self.ops.head_tokens
        return (self.head(x[start : start + size])[0] for start in range(0, len(x), size))

    def residuals(self, batches: Iterable[np.ndarray]) -> Iterator[list[Array]]:
        """For each batch of (B, T + 1) tokens, the stream after each layer."""
        return (self.forward(self.ops.xp.asarray(batch[:, :-1])).residuals[1:] for batch in batches)

    def layer(
        self,
        layer: int,
        stream: Stream,
        threshold_for: Callable[[Array], Array] | None = None,
        hooks: Sequence[Hook] = (),
    ) -> tuple[Stream, LayerPass]:
        """Run one layer, with the stored thresholds unless ``threshold_for`` sets others."""
        ops, config = self.ops, self.config.layers[layer]
        x, length, carried = stream.x, stream.length, dict(stream.carried)
        ops.expect_shape(len(x), length)
        w, mixer, embedding = self.parameters.layer(layer), None, None
        layer_hooks = LayerHooks([self.parameters.sparsifier, *self.hooks, *hooks], layer, length)
        if config.has_mixer:
            place = mixers.Place(self.rotations(layer, length), self.config.window(layer), self._shared.get(layer))
            x, mixer = mixers.forward(ops, config, w, x, place, layer_hooks, carried)
        threshold_for = threshold_for or layers.fixed(self.threshold(layer))
        x, ffn = layers.feed_forward(ops, config, w, x, threshold_for, layer_hooks, carried)
        if layer in self.config.embedded_layers:
            x, embedding = embeddings.forward(ops, config, w, x, layer_hooks, carried)
        scaled = x * w["layer_scale"] if "layer_scale" in w else x
        return Stream(scaled, length, carried), LayerPass(mixer, ffn, embedding, x)

    def final_norm(self, x: Array) -> Array:
        return norms.norm(self.ops, self.config, self.parameters.working, "final_norm", x)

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
        d_carried: Carried = {}
        for layer in reversed(range(count)):
            config = self.config.layers[layer]
            w, d_w, after = self.parameters.layer(layer), gradient.layer(layer), run.streams[layer + 1].x
            terms = (loss.on_residual(ops, layer, count, after, targets[layer + 1]) for loss in losses)
            d_x = _add_terms(ops, terms, values, d_x)
            if recompute:
                saved = self.layer(layer, run.streams[layer], layers.fixed(run.thresholds[layer]), hooks)[1]
            else:
                saved = run.saved.pop()
            if "layer_scale" in w:
                d_w["layer_scale"][...] += (d_x * saved.unscaled).sum()
                d_x *= w["layer_scale"]
            if saved.embedding:
                embeddings.backward(ops, config, w, d_w, saved.embedding, d_x, d_carried)
            penalties = self._penalties(layer, saved.ffn, length, losses, values)
            d_hidden = layers.feed_forward_backward(ops, config, w, d_w, saved.ffn, d_x, d_carried, *penalties)
            if costs is not None:
                ops.add_unit_costs(config, d_hidden, saved.ffn.u, costs[layer, : config.d_ff])
            if saved.mixer:
                mixers.backward(ops, config, w, d_w, saved.mixer, d_x, d_carried)
            gradient.finish_layer(layer)
        ends, first = self.parameters.working, run.streams[0].x
        embeddings.embed_backward(ops, self.config, ends, gradient, tokens.ravel(), first, d_x, d_carried)
        if "positions" in gradient:
            gradient["positions"][:length] += d_x.reshape(*tokens.shape, -1).sum(axis=0)
        if "embedding" in gradient:
            ops.xp.add.at(gradient["embedding"], tokens.ravel(), d_x * self.config.embedding_scale)
        return sum(values, ops.xp.zeros((), ops.dtype)), run

    def _penalties(
        self, layer: int, ffn: layers.FeedForwardPass, length: int, losses: Sequence[Loss], values: list[Array]
    ) -> tuple[Array | None, Array | None]:
        """The losses' gradients for the gate's outputs, and for the routed experts' logits."""
        ops, config, count, d_gated, d_logits = self.ops, self.config.layers[layer], self.config.n_layers, None, None
        if any(type(loss).on_gate is not Loss.on_gate for loss in losses):
            gated = activate(config.activation, ffn.g, ffn.threshold)
            d_gated = _add_terms(ops, (loss.on_gate(ops, layer, count, gated) for loss in losses), values)
        if ffn.routed and config.experts:
            routed = config.experts.routed
            logits, weights = (part[:, :routed].reshape(-1, length, routed) for part in ffn.routed[:2])
            d_logits = _add_terms(ops, (loss.on_router(ops, layer, count, logits, weights) for loss in losses), values)
            d_logits = None if d_logits is None else d_logits.reshape(-1, routed)
        return d_gated, d_logits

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
            norms.norm_backward(ops, config, w, gradient, "final_norm", d_normed, x[rows], d_x[rows])
        return d_x


def _add_terms(ops: Ops, terms: Iterable[Term | None], values: list[Array], total: Array | None = None) -> Array | None:
    """Append the terms' values to ``values``, and return ``total`` plus their gradients."""
    for value, gradient in filter(None, terms):
        values.append(value)
        total = gradient if total is None else ops.add(total, gradient)
    return total
