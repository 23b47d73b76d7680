"""The operations that a training step is made of, each forward beside its backward.

They are written once, for NumPy or CuPy and any float type. A device's subclass replaces the hot ones with fused
kernels, which are tested against these. N is the number of tokens in a batch; ``d_x`` is the gradient for ``x``. An
*operand* is an array in the type that matrix products take, which is bf16 on CUDA.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from castref.train.ops.activations import Array, activate, slope, soft_cap, soft_cap_slope
from castref.train.ops.by_layer import Item, Result, map_layers
from castref_engine.arrays import row_pieces
from castref_engine.checkpoint.formats import CACHED_VALUES, GROUP, GroupedFormat, Matrix, WeightFormat, from_bf16
from castref_engine.config import DEAD_GATE, ModelConfig
from castref_engine.host import memory_limit

# The leading 16 bits of a positive float32 are its bin: 128 to an octave, from 2^-20 to 2^12.
BINS, FIRST_BIN = 4096, (127 - 20) << 7


class AdamStep(NamedTuple):
    learning_rate: float
    gradient_scale: float  # turns the summed gradient into the clipped mean
    step: int  # from 1
    decay: float = 0.0
    attention_rate: float = 1.0  # see `Recipe`
    low_rank_rate: float = 1.0
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-8


class GptqState(NamedTuple):
    """A matrix that GPTQ is quantising, one input at each *turn*; see `castref.casting.gptq`."""

    format: GroupedFormat
    order: Array  # (inputs,) the input of each turn
    feedback: Array  # (inputs, inputs) by turn: the share of each earlier turn's error that it takes on
    targets: Array  # (inputs, outputs) by turn: the weights, with the errors that have been passed on to them
    errors: Array  # the same: the weights, less the quantised ones once their turn is over
    codes: Array  # (inputs, outputs) by input
    input_major: bool
    scales: Array  # float32. If input-major, (inputs, groups) to be chosen; otherwise (groups, outputs), and given


class Ops:
    device = "cpu"
    head_tokens = 256  # whose logits are held at once
    holds_frozen_weights = False  # whether they are dequantised once, and not each time that a layer runs
    gptq_turns = 32  # a power of two; within so many, errors are passed on a row at a time

    def __init__(self, dtype: Any = np.float32, xp: Any = np) -> None:
        self.xp, self.dtype = xp, np.dtype(dtype)
        self.operand_dtype = self.dtype  # of the inputs of matrix products

    def memory_limit(self) -> int | None:
        return memory_limit()

    def to_host(self, array: Array) -> np.ndarray:
        return array if isinstance(array, np.ndarray) else array.get()

    def release(self) -> None:
        """Give back any memory that is only kept for the next pass."""

    def map_matrices(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Like `map`, for a function that works on this device's arrays. The host takes several items at once."""
        return map_layers(function, items)

    def expect_shape(self, tokens: int, length: int) -> None:
        """Be told that a layer is about to run on so many tokens, in sequences of that length."""

    def copy(self, x: Array) -> Array:
        return x.copy()

    def add(self, a: Array, b: Array, sign: float = 1.0) -> Array:
        """``a + b`` as a new array, or with a sign of -1, ``a - b``."""
        return a + b if sign > 0 else a - b

    def operand(self, x: Array, out: Array | None = None) -> Array:
        """``x`` as an operand, which it may be already. If that needs a copy, it may go to ``out``."""
        if out is not None:
            out[...] = x
        return x

    def wide(self, x: Array) -> Array:
        """``x``, which may be an operand, in the float type of the other operations."""
        return x

    def repeatable(self, function: Callable[[Array], Any]) -> Callable[[Array], Any]:
        """Wrap ``function`` so that a device may replay it. Between calls only the contents of arrays may change."""
        return function

    def matmul_operand(self, a: Array, b: Array) -> Array:
        """``a @ b``, as an operand."""
        return a @ b

    def matmul(self, a: Array, b: Array, add_to: Array | None = None) -> Array:
        """``a @ b``, added in place to ``add_to`` if that is given. Either input may be a transposed view."""
        if add_to is None:
            return a @ b
        add_to += a @ b
        return add_to

    def exact_matmul(self, a: Array, b: Array) -> Array:
        """``a @ b`` for two stacks, which are not rounded to operands. Either may be a transposed view."""
        return a @ b

    def dequantise(self, matrix: Matrix) -> Array:
        """A stored matrix, on the host or on this device, dequantised, as an operand."""
        return self.operand(self.xp.asarray(matrix.decode(), self.dtype))

    def sparsify(self, x: Array, threshold: Array, first_sparse: int) -> tuple[Array, Array]:
        """(B, T, entries) with zeros for magnitudes up to the threshold, and the number of entries that are not zero.

        Positions before ``first_sparse`` pass whole. ``x`` may be an operand, and the result is then one.
        """
        sparse = np.where(abs(x) <= threshold, x.dtype.type(0), x)
        sparse[:, :first_sparse] = x[:, :first_sparse]
        return sparse, (sparse != 0).sum()

    def where_live(self, values: Array, live: Array, dead: float) -> Array:
        """An array with ``live`` where the values, which may be an operand, are not zero, and ``dead`` elsewhere."""
        return np.where(values != 0, live, live.dtype.type(dead))

    def activate(self, name: str, g: Array, threshold: Array) -> Array:
        return activate(name, g, threshold)

    def rms_norm(self, x: Array, gain: Array, eps: float) -> Array:
        return x * _inverse_rms(x, eps) * gain

    def rms_norm_backward(self, d_y: Array, x: Array, gain: Array, eps: float, d_gain: Array, d_x: Array) -> None:
        """Add the gradients for the norm's gain and input to ``d_gain`` and ``d_x``."""
        scale = _inverse_rms(x, eps)
        unit, d_unit = x * scale, d_y * gain
        d_gain += (d_y * unit).sum(axis=0)
        d_x += scale * (d_unit - unit * (d_unit * unit).mean(axis=1, keepdims=True))

    def attention(self, config: ModelConfig, qkv: Array, rotations: Array, window: int) -> tuple[Array, Any]:
        """Causal attention within each sequence of ``len(rotations)`` tokens, over the last ``window`` of them.

        Also returns what backward needs.
        """
        length, scale = len(rotations), config.query_scale
        q, k, v = (_heads(config, qkv[:, columns], length) for columns in config.qkv_rows[:3])
        q, k, v = _rotate(q, rotations, 1) * scale, _rotate(k, rotations, 1), v.copy()
        weights = soft_cap(q @ k.swapaxes(-1, -2), config.attention_cap)  # (B, KV heads, group, T, T)
        slopes = soft_cap_slope(weights, config.attention_cap) if config.attention_cap else None
        hidden = self.xp.full((length, length), -np.inf, self.dtype)
        weights += self.xp.triu(hidden, 1) + self.xp.tril(hidden, -window)
        weights -= weights.max(axis=-1, keepdims=True)
        np.exp(weights, out=weights)
        weights /= weights.sum(axis=-1, keepdims=True)
        mixed = weights @ v
        return _join_heads(mixed), (q, k, v, weights, mixed, slopes)

    def attention_backward(self, config: ModelConfig, d_out: Array, saved: Any, rotations: Array) -> Array:
        q, k, v, weights, mixed, slopes = saved
        d_mixed = _heads(config, d_out, len(rotations)).copy()
        d_v = (weights.swapaxes(-1, -2) @ d_mixed).sum(axis=2, keepdims=True)
        d_scores = d_mixed @ v.swapaxes(-1, -2)
        d_scores -= (d_mixed * mixed).sum(axis=-1, keepdims=True)
        d_scores *= weights if slopes is None else weights * slopes
        d_q = _rotate(d_scores @ k, rotations, -1) * config.query_scale
        d_k = _rotate((d_scores.swapaxes(-1, -2) @ q).sum(axis=2, keepdims=True), rotations, -1)
        return np.concatenate([_join_heads(part) for part in (d_q, d_k, d_v)], axis=1)

    def gate(self, config: ModelConfig, g: Array, u: Array, threshold: Array) -> tuple[Array, Array]:
        """``A(g) * B(u)``, and the number of zeros in ``A(g)``."""
        gated = activate(config.activation, g, threshold)
        up = u if config.up_activation is None else activate(config.up_activation, u)
        return gated * up, (gated == 0).sum()

    def sparse_gate(
        self, config: ModelConfig, g: Array, u: Array, thresholds: Sequence[Array], length: int
    ) -> tuple[Array, Array, Array]:
        """`gate` with the sites G and P, for sequences of that length. ``thresholds`` are the gate's, G's and P's.

        Returns a ``g`` that is dead wherever G left a zero, the product, and the live entries at G and at P. The ``g``
        that was given may be overwritten.
        """
        threshold, at_g, at_p = thresholds
        shape, first = (-1, length, g.shape[1]), int(config.first_unthinned)
        gated, live_gates = self.sparsify(self.activate(config.activation, g, threshold).reshape(shape), at_g, first)
        g = self.where_live(gated.reshape(g.shape), g, DEAD_GATE)
        hidden, live_products = self.sparsify(self.gate(config, g, u, threshold)[0].reshape(shape), at_p, first)
        return g, hidden.reshape(g.shape), self.xp.stack([live_gates, live_products])

    def gate_backward(
        self, config: ModelConfig, d_hidden: Array, g: Array, u: Array, threshold: Array, d_gated: Array | None
    ) -> tuple[Array, Array]:
        """The gradients for ``g`` and ``u``. ``d_gated`` is any further gradient for ``A(g)``, from a penalty."""
        d_u = d_hidden * activate(config.activation, g, threshold)
        if config.up_activation is not None:
            d_u *= slope(config.up_activation, u)
            u = activate(config.up_activation, u)
        d_g = d_hidden * u if d_gated is None else d_hidden * u + d_gated
        return d_g * slope(config.activation, g, threshold), d_u

    def add_unit_costs(self, config: ModelConfig, d_hidden: Array, u: Array, costs: Array) -> None:
        """Add, for each unit, the squares of the gradient for its ``A(g)``, whether it was live or dead."""
        d_gated = d_hidden * (u if config.up_activation is None else activate(config.up_activation, u))
        costs += np.einsum("ij,ij->j", d_gated, d_gated)

    def count_scores(self, config: ModelConfig, g: Array, weights: Array, histogram: Array) -> None:
        """Count the positive values of ``A(g) * weights``, with no threshold, into logarithmic bins."""
        scores = (activate(config.activation, g) * weights).astype(np.float32, copy=False)
        bins = np.clip((scores[scores > 0].view(np.int32) >> 16) - FIRST_BIN, 0, BINS - 1)
        histogram += np.bincount(bins, minlength=BINS)

    def cross_entropy(self, logits: Array, targets: Array) -> tuple[Array, Array]:
        """The summed loss, and its gradient for the logits."""
        rows = self.xp.arange(len(logits))
        probabilities, log_total = _softmax(logits)
        probabilities[rows, targets] -= 1
        return (log_total[:, 0] - logits[rows, targets]).sum(), probabilities

    def divergence(self, logits: Array, teacher_logits: Array) -> tuple[Array, Array]:
        """The summed KL divergence from the teacher's distribution, and its gradient for the logits."""
        (ours, our_total), (theirs, their_total) = _softmax(logits), _softmax(teacher_logits)
        ours -= theirs
        theirs *= teacher_logits - logits
        return (theirs.sum(axis=1, keepdims=True) + our_total - their_total).sum(), ours

    def relative_error(self, error: Array, weighted: Array, target: Array, weight: float) -> tuple[Array, Array]:
        """``weight * 2 (sqrt(1 + r) - 1)`` summed over tokens, and its gradient for ``error``.

        r is ``error . weighted`` over the target's own square. ``weighted`` is ``error`` times a symmetric matrix.
        """
        square = (target * target).sum(axis=1, keepdims=True) + 1e-12
        relative = (error * weighted).sum(axis=1, keepdims=True) / square
        root = np.sqrt(1 + relative)
        return (2 * weight * relative / (root + 1)).sum(), weighted * (2 * weight / (square * root))

    def square_sums(self, rows: Array) -> Array:
        """The sum of the squares of each of a few long rows, in float64."""
        return self.xp.asarray([sum(float(part @ part) for part in _blocks(row)) for row in rows])

    def quantise(self, matrix: Array, format: WeightFormat, out: Array) -> None:
        """Fake quantisation: write the weights as they would be after storing them in that format."""
        self.operand(self.xp.asarray(Matrix.encode(self.to_host(matrix), format).decode()), out)

    def choose_scales(self, groups: Array, importance: Array, format: GroupedFormat) -> Array:
        """For (rows, groups, GROUP) weights, the float32 values of the format's best bf16 scales.

        Those have the least squared error, times the (groups, GROUP) ``importance``.
        """
        pieces = row_pieces(self.xp, len(groups), importance.size, CACHED_VALUES)
        return np.concatenate([_best_scales(groups[rows], format, importance) for rows in pieces])

    def quantise_inputs(self, state: GptqState, start: int, stop: int) -> None:
        """Take those of GPTQ's turns. The errors of all before ``start`` must be in their targets."""
        format, order, feedback, targets, errors, codes, input_major, all_scales = state
        for turn, row in enumerate(order[start:stop].tolist(), start):
            values = targets[turn] + feedback[turn, start:turn] @ errors[start:turn]
            if input_major:
                all_scales[row] = _best_scales(values.reshape(-1, GROUP), format)
            scales = np.repeat(all_scales[row], GROUP) if input_major else all_scales[row // GROUP]
            levels = format.levels(values, scales)
            errors[turn] -= levels * scales
            codes[row] = levels + format.zero

    def nesterov(self, gradient: Array, momentum: Array, step: AdamStep) -> None:
        """Update a flat momentum, and replace the gradient with the direction to move against."""
        for g, m in zip(_blocks(gradient), _blocks(momentum), strict=True):
            g *= step.gradient_scale
            m *= step.beta1
            m += g
            g += step.beta1 * m

    def blend(self, stack: Array, scale: Array, diagonal: float = 0.0) -> Array:
        """``scale * matrix + diagonal * I`` for a stack, ready for a product. Each may have its own scale."""
        out = stack * (scale if np.isscalar(scale) else scale[:, None, None])
        return out + diagonal * self.xp.eye(stack.shape[1], dtype=self.dtype) if diagonal else out

    def adamw(self, values: Array, gradient: Array, mean: Array, square: Array, step: AdamStep) -> None:
        """Update flat ``values`` and both moments in place."""
        for w, g, m, v in zip(*map(_blocks, (values, gradient, mean, square)), strict=True):
            g = g * step.gradient_scale
            m += (1 - step.beta1) * (g - m)
            v += (1 - step.beta2) * (g * g - v)
            w *= 1 - step.learning_rate * step.decay
            spread = np.sqrt(v / (1 - step.beta2**step.step)) + step.eps
            w -= step.learning_rate / (1 - step.beta1**step.step) * m / spread


def _blocks(values: Array) -> list[Array]:
    """Pieces of a flat array whose temporaries stay in the cache, or on a GPU within reason."""
    size = 1 << (15 if isinstance(values, np.ndarray) else 26)
    return [values[start : start + size] for start in range(0, len(values), size)]


def _best_scales(groups: Array, format: GroupedFormat, importance: Array | None = None) -> Array:
    peaks = np.take_along_axis(groups, np.abs(groups).argmax(axis=-1)[..., None], axis=-1)

    def cost(errors: Array) -> Array:
        return np.einsum("...i,...i->...", errors, errors if importance is None else errors * importance)

    return from_bf16(format.search_scales(groups, peaks, cost)[..., 0])


def _inverse_rms(x: Array, eps: float) -> Array:
    return 1 / np.sqrt((x * x).mean(axis=1, keepdims=True) + eps)


def _softmax(logits: Array) -> tuple[Array, Array]:
    """The probabilities, and the log of each row's sum of exponentials."""
    largest = logits.max(axis=1, keepdims=True)
    weights = logits - largest
    total = np.exp(weights, out=weights).sum(axis=1, keepdims=True)
    weights /= total
    return weights, largest + np.log(total)


def _heads(config: ModelConfig, x: Array, length: int) -> Array:
    """(N, heads * head_dim) as (B, KV heads, heads to each, T, head_dim)."""
    return x.reshape(len(x) // length, length, config.n_kv_heads, -1, config.head_dim).transpose(0, 2, 3, 1, 4)


def _join_heads(x: Array) -> Array:
    return x.transpose(0, 3, 1, 2, 4).reshape(x.shape[0] * x.shape[3], -1)


def _rotate(x: Array, rotations: Array, direction: int) -> Array:
    """Rotary embedding. Its backward is the rotation in the other direction."""
    (a, b), (cos, sin) = np.split(x, 2, axis=-1), np.split(rotations, 2, axis=-1)
    sin = sin * direction
    return np.ascontiguousarray(np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1))
