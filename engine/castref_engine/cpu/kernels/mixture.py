"""The feed-forward step for a mixture of experts.

Each thread owns the same slice of every expert's units. It gathers the tokens that chose an expert, and runs them
as `castref_engine.cpu.kernels.ffn` does. A token's sum goes through its experts in their order, whatever is beside it.
"""

from typing import NamedTuple

import numpy as np

from castref_engine.cpu.kernels.ffn import FeedForward, add_units, clear_partials
from castref_engine.cpu.kernels.project import LINE_FLOATS, prepare_input
from castref_engine.cpu.kernels.workspace import TOKENS, Workspace
from castref_engine.cpu.runtime.pointers import at
from castref_engine.cpu.runtime.records import Packed, Rows, helper, row, share


class Routing(NamedTuple):
    space: Workspace
    scores: Rows  # (T, E): the router's logits, which become the experts' weights
    taken: Rows  # (T, E) scratch
    experts: int
    active: int
    normalise: bool
    softmax: bool


class Mixture(NamedTuple):
    layer: FeedForward
    weights: Rows  # (T, E)
    units: int  # of an expert
    gathered: Packed  # a `Gathered` for each thread


def route(arguments: Packed, thread: int, threads: int) -> None:
    step = arguments[0]
    start, stop = share(step.space.counts[TOKENS], thread, threads, 1)
    for token in range(start, stop):
        scores, taken, top, broken = row(step.scores, token), row(step.taken, token), -np.inf, False
        for expert in range(step.experts):
            taken[expert], top, broken = 0, max(top, scores[expert]), broken or scores[expert] != scores[expert]
        for _ in range(step.active):
            best = -1
            for expert in range(step.experts):
                if not taken[expert] and (best < 0 or scores[expert] > scores[best]):
                    best = expert
            taken[best] = 1
        total = 0.0
        for expert in range(step.experts):
            logit = np.float64(scores[expert])
            score = np.exp(logit - top) if step.softmax else max(logit, 0.0) / (1 + np.exp(-abs(logit)))
            total += score if taken[expert] or not step.normalise else 0.0
            scores[expert] = score * taken[expert]
        for expert in range(step.experts):
            scores[expert] = np.nan if broken else scores[expert] / (total if step.softmax else 1.0)


def mix_experts(arguments: Packed, thread: int, threads: int) -> None:
    step = arguments[0]
    layer, own = step.layer, step.gathered[thread]
    scratch, tokens = layer.space.scratch[thread], layer.space.counts[TOKENS]
    clear_partials(scratch, tokens)
    first, stop = share(step.units, thread, threads, LINE_FLOATS)
    if first >= stop:
        return
    x = prepare_input(layer.x, 0, tokens, layer.up, scratch.normed, scratch.prepared)
    for base in range(0, layer.up.rows, step.units):
        count, weights = 0, at(step.weights.data, (layer.first_unit + base) // step.units)
        for token in range(tokens):
            if weights[token * step.weights.stride] != 0:
                own.tokens[count], own.weights[count] = token, weights[token * step.weights.stride]
                _copy_row(scratch.prepared, token, own.scratch.prepared, count)
                _copy_row(scratch.partial, token, own.scratch.partial, count)
                own.scratch.dead[count] = 0
                count += 1
        if count:
            add_units(layer, own.scratch, x, count, base + first, base + stop, True, own.weights)
        for index in range(count):
            _copy_row(own.scratch.partial, index, scratch.partial, own.tokens[index])
            scratch.dead[own.tokens[index]] += own.scratch.dead[index]
            scratch.routed[own.tokens[index]] += stop - first


@helper
def _copy_row(source: Rows, index: int, target: Rows, place: int) -> None:
    values, out = row(source, index), row(target, place)
    for column in range(source.stride):
        out[column] = values[column]
