"""The trainer's fused kernels for losses and the optimiser. Arrays are contiguous float32."""

from __future__ import annotations

from llvmlite import ir

from castref_engine.cpu.simd.functions import sqrt
from castref_engine.cpu.simd.primitive import Address
from castref_engine.cpu.simd.vectors import I32, Emitter, Value
from castref_engine.cpu.training.bulk import Bulk, Number, Span, Worker, exponentials, row_of, softmax_row, spans, total

_F64, _RUN = ir.DoubleType(), 1 << 14


def _store_all(e: Emitter, results: Value, row: Value, *values: Value) -> None:
    for index, value in enumerate(values):
        e.store(results + (row * len(values) + index) * 4, value.pick([0]))


@Bulk
def softmax(e: Emitter, worker: Worker, rows: Value, size: Value, logits: Address, out: Address, sums: Address) -> None:
    """Each row's softmax. ``sums`` gets the row's largest logit, and its sum of exponentials relative to that."""
    with worker.items(e, rows) as row:
        logits, out = row_of(row, size, logits, out)
        _store_all(e, sums, row, *softmax_row(e, logits, size, out))


@Bulk
def divergence(
    e: Emitter,
    worker: Worker,
    rows: Value,
    size: Value,
    logits: Address,
    teacher: Address,
    gradient: Address,
    scratch_by_thread: Address,
    results: Address,
) -> None:
    """The KL divergence and its gradient. A row's divergence is its first result plus the log of its second."""
    (theirs,) = row_of(worker.thread, size, scratch_by_thread)
    with worker.items(e, rows) as row:
        logits, teacher, gradient = row_of(row, size, logits, teacher, gradient)
        our_top, our_weight = exponentials(e, logits, size, gradient)
        their_top, their_weight = exponentials(e, teacher, size, theirs)
        our_scale, their_scale = e.constant(1.0) / our_weight, e.constant(1.0) / their_weight

        def term(span: Span) -> Value:
            probability = span.get(theirs) * their_scale
            span.put(gradient, span.get(gradient) * our_scale - probability)
            return probability * (span.get(teacher) - their_top - (span.get(logits) - our_top))

        _store_all(e, results, row, total(e, size, term), our_weight * their_scale)


@Bulk
def relative_error(
    e: Emitter,
    worker: Worker,
    rows: Value,
    size: Value,
    error: Address,
    weighted: Address,
    target: Address,
    weight: Number,
    gradient: Address,
    values: Address,
) -> None:
    with worker.items(e, rows) as row:
        error, weighted, target, gradient = row_of(row, size, error, weighted, target, gradient)
        square = total(e, size, lambda span: span.get(target) * span.get(target)) + 1e-12
        relative = total(e, size, lambda span: span.get(error) * span.get(weighted)) / square
        root = sqrt(e, relative + 1.0)
        scale = weight * 2.0 / (square * root)
        for span in spans(e, size):
            span.put(gradient, span.get(weighted) * scale)
        _store_all(e, values, row, weight * 2.0 * relative / (root + 1.0))


@Bulk
def adamw(
    e: Emitter,
    worker: Worker,
    count: Value,
    values: Address,
    gradient: Address,
    mean: Address,
    square: Address,
    scale: Number,
    beta1: Number,
    beta2: Number,
    eps: Number,
    kept: Number,
    step_size: Number,
    correction: Number,
) -> None:
    """One AdamW step. ``step_size`` has the first moment's bias correction, and ``correction`` is the second's."""
    stop, start = worker.share(count)
    values, gradient, mean, square = (array + start * 4 for array in (values, gradient, mean, square))
    for span in spans(e, stop - start):
        g = span.get(gradient) * scale
        m = span.put(mean, e.fma(beta1, span.get(mean) - g, g))
        v = span.put(square, e.fma(beta2, span.get(square) - g * g, g * g))
        span.put(values, span.get(values) * kept - step_size * m / (sqrt(e, v * correction) + eps))


@Bulk
def square_sums(e: Emitter, worker: Worker, rows: Value, size: Value, x: Address, stride: Value, sums: Address) -> None:
    """Sum each row's squares into ``sums``, float64 (threads, rows), in runs short enough to sum in float32."""
    stop, start = worker.share(size)
    with e.loop(rows) as row, e.loop(stop, _RUN, start) as first:
        run, place = x + row * stride + first * 4, sums + (worker.thread * rows + row) * 8
        part = total(e, (stop - first).minimum(e.integer(_RUN)), lambda span: span.get(run) * span.get(run))
        wide = e.builder.fpext(e.builder.extract_element(part.raw, I32(0)), _F64)
        e.store(place, Value(e.builder, e.builder.fadd(e.load_scalar(place, _F64).raw, wide)))
