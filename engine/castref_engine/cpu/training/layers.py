"""The trainer's fused kernels for a layer. Arrays are contiguous float32 unless a stride is given."""

from __future__ import annotations

from castref_engine.cpu.simd.functions import activate, slope, sqrt
from castref_engine.cpu.simd.primitive import Address
from castref_engine.cpu.simd.vectors import F32, I32, I64, Emitter, Value
from castref_engine.cpu.training.bulk import Bulk, Number, Span, Worker, row_of, softmax_row, spans, total


def _inverse_rms(e: Emitter, x: Value, size: Value, eps: Value) -> Value:
    squares = total(e, size, lambda span: span.get(x) * span.get(x))
    return e.constant(1.0) / sqrt(e, squares / e.splat(size.to(F32)) + eps)


@Bulk
def rms_norm(
    e: Emitter, worker: Worker, rows: Value, size: Value, x: Address, gain: Address, eps: Number, out: Address
) -> None:
    with worker.items(e, rows) as row:
        x, out = row_of(row, size, x, out)
        scale = _inverse_rms(e, x, size, eps)
        for span in spans(e, size):
            span.put(out, span.get(x) * scale * span.get(gain))


@Bulk
def rms_norm_backward(
    e: Emitter,
    worker: Worker,
    rows: Value,
    size: Value,
    d_y: Address,
    x: Address,
    gain: Address,
    eps: Number,
    d_x: Address,
    d_gain_by_thread: Address,
) -> None:
    (d_gain,) = row_of(worker.thread, size, d_gain_by_thread)
    with worker.items(e, rows) as row:
        d_y, x, d_x = row_of(row, size, d_y, x, d_x)
        scale = _inverse_rms(e, x, size, eps)
        along = total(e, size, lambda span: span.get(d_y) * span.get(gain) * span.get(x))
        along *= scale * scale / e.splat(size.to(F32))
        for span in spans(e, size):
            span.add(d_gain, span.get(d_y) * span.get(x) * scale)
            span.add(d_x, scale * (span.get(d_y) * span.get(gain) - span.get(x) * along))


@Bulk
def move_heads(
    e: Emitter,
    worker: Worker,
    way: str,
    embedding: str,
    tokens: Value,
    length: Value,
    heads: Value,
    size: Value,
    by_token: Address,
    stride: Value,
    by_head: Address,
    rotations: Address,
    scale: Number,
) -> None:
    """Copy heads between (B * T, stride) and (B, heads, T, size). A "rotary" embedding turns forwards in a "split"."""
    half = size // 2
    with worker.items(e, tokens) as token, e.loop(heads) as head:
        place = (token // length * heads + head) * length + token % length
        ends = by_token + token * stride + head * size * 4, by_head + place * size * 4
        (source, target), rotation = ends if way == "split" else ends[::-1], rotations + token % length * size * 4
        for span in spans(e, half):
            a, b = span.get(source) * scale, span.get(source + half * 4) * scale
            if embedding == "rotary":
                cos, sin = span.get(rotation), span.get(rotation + half * 4) * (1.0 if way == "split" else -1.0)
                a, b = a * cos - b * sin, b * cos + a * sin
            span.put(target, a)
            span.put(target + half * 4, b)


@Bulk
def causal_softmax(e: Emitter, worker: Worker, rows: Value, length: Value, window: Value, scores: Address) -> None:
    """Softmax in place. Row r is the query at position r % length, and sees ``window`` keys up to its own."""
    with worker.items(e, rows) as row:
        (scores,), stop = row_of(row, length, scores), row % length + 1
        start = (stop - window).maximum(0)
        seen = scores + start * 4
        softmax_row(e, seen, stop - start, seen)
        for unseen, count in ((scores, start), (scores + stop * 4, length - stop)):
            for span in spans(e, count):
                span.put(unseen, e.constant(0.0))


@Bulk
def softmax_backward(e: Emitter, worker: Worker, rows: Value, length: Value, weights: Address, d: Address) -> None:
    """Turns ``d`` from the gradient for the weights into that for the scores."""
    with worker.items(e, rows) as row:
        weights, d = row_of(row, length, weights, d)
        mean = total(e, length, lambda span: span.get(d) * span.get(weights))
        for span in spans(e, length):
            span.put(d, (span.get(d) - mean) * span.get(weights))


@Bulk
def gate(
    e: Emitter,
    worker: Worker,
    first: str,
    second: str,
    rows: Value,
    size: Value,
    g: Address,
    u: Address,
    threshold: Address,
    hidden: Address,
    dead_by_row: Address,
) -> None:
    with worker.items(e, rows) as row:
        g, u, hidden = row_of(row, size, g, u, hidden)

        def zeros(span: Span) -> Value:
            gated = activate(e, first, span.get(g), span.get(threshold))
            span.put(hidden, gated * activate(e, second, span.get(u)))
            return e.constant(0.0).unless(gated * gated <= 0.0, 1.0)

        e.store(dead_by_row + row * 4, total(e, size, zeros).pick([0]))


@Bulk
def gate_backward(
    e: Emitter,
    worker: Worker,
    first: str,
    second: str,
    rows: Value,
    size: Value,
    d_hidden: Address,
    g: Address,
    u: Address,
    threshold: Address,
    penalty: Address,
    penalty_size: Value,
    d_g: Address,
    d_u: Address,
) -> None:
    """The gradients for the gate and `up`. With a ``penalty_size`` of 0, all rows share one penalty gradient."""
    with worker.items(e, rows) as row:
        d_hidden, g, u, d_g, d_u = row_of(row, size, d_hidden, g, u, d_g, d_u)
        (penalty,) = row_of(row, penalty_size, penalty)
        for span in spans(e, size):
            d, gates, ups, limits = map(span.get, (d_hidden, g, u, threshold))
            span.put(d_g, e.fma(d, activate(e, second, ups), span.get(penalty)) * slope(e, first, gates, limits))
            span.put(d_u, d * activate(e, first, gates, limits) * slope(e, second, ups))


@Bulk
def unit_costs(
    e: Emitter, worker: Worker, second: str, rows: Value, size: Value, d_hidden: Address, u: Address, by_thread: Address
) -> None:
    (costs,) = row_of(worker.thread, size, by_thread)
    with worker.items(e, rows) as row:
        d_hidden, u = row_of(row, size, d_hidden, u)
        for span in spans(e, size):
            d_gated = span.get(d_hidden) * activate(e, second, span.get(u))
            span.add(costs, d_gated * d_gated)


@Bulk
def count_scores(
    e: Emitter,
    worker: Worker,
    first: str,
    rows: Value,
    size: Value,
    g: Address,
    weights: Address,
    first_bin: Value,
    bins: Value,
    places_by_thread: Address,
    counts_by_thread: Address,
) -> None:
    """Count the units' scores into bins. A thread has ``size`` 32-bit places, and ``bins + size`` 64-bit counts.

    A score that is not positive is counted for its unit, past the bins: on one spare count each would wait its turn.
    """
    (places,) = row_of(worker.thread, size, places_by_thread)
    counts = counts_by_thread + worker.thread * (bins + size) * 8
    lowest, spare = e.splat(first_bin.to(I32)), e.splat(bins.to(I32))
    with worker.items(e, rows) as row:
        (g,) = row_of(row, size, g)
        for span in spans(e, size):
            scores = activate(e, first, span.get(g)) * span.get(weights)
            binned = ((scores.view(I32) >> 16) - lowest).maximum(0).minimum(spare - 1)
            span.put(places, (spare + span.columns).unless(e.constant(0.0) < scores, binned))
        with e.loop(size) as unit:
            count = counts + e.load_scalar(places + unit * 4, I32).to(I64) * 8
            e.store(count, e.load_scalar(count, I64) + 1)
