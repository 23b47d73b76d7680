"""The step that adds a block's output to the residual stream, in a model that norms or scales it first."""

from typing import NamedTuple

import numpy as np

from castref_engine.cpu.kernels.project import Input, normalised
from castref_engine.cpu.kernels.workspace import TOKENS, Workspace
from castref_engine.cpu.runtime.records import Packed, Rows, row, share


class Output(NamedTuple):
    space: Workspace
    y: Input  # (T, D)
    columns: int
    scale: float
    residual: Rows  # (T, D)


def add_output(arguments: Packed, thread: int, threads: int) -> None:
    step = arguments[0]
    first, stop = share(step.space.counts[TOKENS], thread, threads, 1)
    for token in range(first, stop):
        y = normalised(step.y, token, 1, step.columns, step.space.scratch[thread].normed).data
        residual, scale = row(step.residual, token), np.float32(step.scale)
        for column in range(step.columns):
            residual[column] += scale * y[column]
