"""The scores of a low-bit head that is one plane."""

from typing import NamedTuple

import numpy as np

from castref_engine.checkpoint.formats import Matrix
from castref_engine.checkpoint.plane import PLANE
from castref_engine.cpu.graded.groups import SHALLOW_OFFSET
from castref_engine.cpu.graded.jobs import SHARED_BYTES
from castref_engine.cpu.graded.matrix import Rotation, on_cache_lines, room_for, rotate_input
from castref_engine.cpu.graded.planes import QUAD, dot_rows
from castref_engine.cpu.graded.vectors import round_rotated
from castref_engine.cpu.kernels.linear import Input, normalised
from castref_engine.cpu.kernels.workspace import LINE_FLOATS, OUTPUTS, TOKENS, Tracer, Workspace, record
from castref_engine.cpu.runtime.pointers import at, pointer_to
from castref_engine.cpu.runtime.records import Packed, Rows, helper, padded, row, share
from castref_engine.cpu.runtime.team import Launch


class PlaneHead(NamedTuple):
    space: Workspace
    x: Input
    data: np.ndarray  # which keeps the plane alive
    address: int
    stride: int  # of rows, which start on cache lines
    size: int  # the bytes of a row
    rows: int
    columns: int
    row_scales: np.ndarray
    column_scales: np.ndarray
    bias: np.ndarray
    rotation: Rotation
    work: Rows  # (threads * 2, columns)
    inputs: Rows  # (threads * T, a line and the columns): each thread's rounded inputs
    tokens: int
    out: Rows
    trace: Rows  # of the rotated inputs


def score_launch(space: Workspace, x: Input, head: Matrix, bias: np.ndarray, out: Rows, trace: Tracer) -> Launch:
    (plane, row_scales), rotation, room = PLANE.split(head.data), Rotation.of(head.columns), room_for(head.columns)
    data, threads, tokens = on_cache_lines(plane), len(space.partials), len(out.data)
    layout = (data, data.ctypes.data, data.strides[0], plane.shape[1], *head.shape)
    scales = (row_scales, padded(head.column_scales), padded(bias), rotation)
    scratch = (Rows.zeros(2 * threads, room), Rows.zeros(threads * tokens, LINE_FLOATS + room // 4), tokens)
    traced = trace("head_rotated", rotation.size)
    return Launch("head", score_rows, PlaneHead(space, x, *layout, *scales, *scratch, out, traced))


def score_rows(arguments: Packed, thread: int, threads: int) -> None:
    args = arguments[0]
    space, work, rotated = args.space, row(args.work, 2 * thread), row(args.work, 2 * thread + 1)
    outputs = space.counts[OUTPUTS]
    for token in range(outputs):
        place, x = space.counts[TOKENS] - outputs + token, _input_of(args, thread, token)
        normed = normalised(args.x, place, 1, args.columns, space.scratch[thread].normed).data
        rotate_input(args.rotation, normed, args.column_scales, work, rotated)
        record(args.trace, token, 0, rotated, args.rotation.size)
        round_rotated(rotated, args.rotation.size, x, at(x, -2))
    (first, stop), block = share(args.rows, thread, threads, LINE_FLOATS), max(SHARED_BYTES // args.stride, QUAD)
    for start in range(first, stop, block):
        for token in range(outputs):
            _score(args, _input_of(args, thread, token), start, min(start + block, stop), work, row(args.out, token))


@helper
def _input_of(args: PlaneHead, thread: int, token: int) -> np.ndarray:
    """The two floats before it are its scale and its sum."""
    return at(row(args.inputs, thread * args.tokens + token), LINE_FLOATS)


@helper
def _score(args: PlaneHead, x: np.ndarray, first: int, stop: int, work: np.ndarray, out: np.ndarray) -> None:
    """A quad's rows lie far apart, so that each continues a stream. Past the end, the last row stands in."""
    addresses, dots = pointer_to(work, np.int64), pointer_to(at(work, 4 * QUAD), np.int32)
    apart, offset = (stop - first + QUAD - 1) // QUAD, np.int64(x[-1]) * SHALLOW_OFFSET
    for quad in range(first, first + apart):
        for index in range(QUAD):
            addresses[index] = args.address + min(quad + index * apart, stop - 1) * args.stride
            addresses[QUAD + index] = addresses[index] + args.stride
        dot_rows(1, addresses, at(addresses, QUAD), args.size, args.stride, x, dots)
        for index in range(QUAD):
            out[min(quad + index * apart, stop - 1)] = np.float32(dots[index] - offset)
    scores, row_scales, bias, scale = at(out, first), at(args.row_scales, first), at(args.bias, first), x[-2]
    for index in range(stop - first):
        scores[index] = scores[index] * (row_scales[index] * scale) + bias[index]
