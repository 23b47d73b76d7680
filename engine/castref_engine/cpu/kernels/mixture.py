"""The feed-forward kernels for a mixture of experts.

Each thread owns the same slice of every expert. It gathers the tokens that chose an expert, and runs them as a plain
layer's kernel does. A token's sum goes through its experts in their order, whatever is beside it.
"""

from typing import NamedTuple

import numpy as np

from castref_engine.checkpoint.formats import ROW_BLOCK
from castref_engine.cpu.kernels.ffn import add_units, prepare_inputs
from castref_engine.cpu.kernels.linear import Input, add_inputs, clear_partials, linear, normalised, summed_columns
from castref_engine.cpu.kernels.workspace import ROUTED, TOKENS, Scratch, Tracer, Workspace, copy, record, tally_of
from castref_engine.cpu.runtime.pointers import at
from castref_engine.cpu.runtime.records import Packed, Rows, helper, padded, row, share
from castref_engine.cpu.runtime.team import Launch
from castref_engine.feedforward import FeedForwardWeights


class Routing(NamedTuple):
    space: Workspace
    scores: Rows  # (T, E): the router's logits, which become the experts' weights
    taken: Rows  # (T, E) scratch
    experts: int
    routed: int  # the first so many, which are not shared
    chosen: int  # of those
    normalise: bool
    softmax: bool
    scales: np.ndarray  # (E,)
    trace: Rows  # of the weights


class Mixture(NamedTuple):
    space: Workspace
    experts: Packed  # for each that this process has: a `FeedForward`, or the `InputMajorProduct` of its gate
    own_experts: int  # how many those are
    first_expert: int  # their place among all
    weights: Rows  # (T, E)
    # A token's row of given gates has a part for each expert that it takes, and not for all.
    parts: int
    part_columns: int
    gathered: Packed  # a second `Scratch` for each thread


def routing(
    space: Workspace, layer: FeedForwardWeights, x: Input, scores: Rows, taken: Rows, trace: Tracer
) -> list[Launch]:
    """The launches that put each expert's weight in ``scores``, from the FFN's input."""
    experts, router = layer.experts, layer.router
    assert experts is not None
    assert router is not None
    if layer.router_norm is not None:
        x = Input.of(x.values, layer.router_norm, x.eps)
    scales = padded(np.ones(experts.count) if layer.expert_scales is None else layer.expert_scales)
    choice = experts.routed, experts.active - experts.shared, experts.normalise, experts.scores == "softmax"
    arguments = Routing(space, scores, taken, experts.count, *choice, scales, trace("experts", experts.count))
    return [*linear("ffn", space, x, router, scores), Launch("ffn", route, arguments)]


def route(arguments: Packed, thread: int, threads: int) -> None:
    args = arguments[0]
    start, stop = share(args.space.counts[TOKENS], thread, threads, 1)
    for token in range(start, stop):
        scores, taken, top, broken = row(args.scores, token), row(args.taken, token), -np.inf, False
        for expert in range(args.experts):
            taken[expert], broken = 0, broken or scores[expert] != scores[expert]
        for _ in range(args.chosen):
            best = -1
            for expert in range(args.routed):
                if not taken[expert] and (best < 0 or scores[expert] > scores[best]):
                    best = expert
            taken[best], top = 1, max(top, scores[best])
        total = 0.0
        for expert in range(args.routed):
            logit = np.float64(scores[expert])
            score = np.exp(logit - top) if args.softmax else max(logit, 0.0) / (1 + np.exp(-abs(logit)))
            total += score if taken[expert] or not args.normalise else 0.0
            scores[expert] = score * taken[expert]
        for expert in range(args.experts):
            weight = scores[expert] / (total if args.softmax else 1.0)
            if expert >= args.routed:
                weight = 1 / (1 + np.exp(-np.float64(scores[expert])))
            scores[expert] = np.nan if broken else weight * args.scales[expert]
        record(args.trace, token, 0, scores, args.experts)


def sum_expert_gates(arguments: Packed, thread: int, threads: int) -> None:
    """Site X in a mixture: partial sums of the gates of the experts that each token takes."""
    args = arguments[0]
    scratch, own, tokens = args.space.scratch[thread], args.gathered[thread], args.space.counts[TOKENS]
    clear_partials(scratch, tokens, args.parts * args.part_columns)
    like = args.experts[0]
    first, stop = share(like.weights.rows, thread, threads, ROW_BLOCK)
    if first >= stop:
        return
    x = normalised(like.x, 0, tokens, like.weights.rows, scratch.normed)
    for expert in range(args.own_experts):
        count = _gather_tokens(args, expert, own)
        if count:
            clear_partials(own, count, args.part_columns)
            add_inputs(args.experts[expert], own, x, count, first, stop)
        for index in range(count):
            part = at(row(scratch.partial, own.tokens[index]), own.gate_starts[index])
            copy(row(own.partial, index), part, args.part_columns)


def run_experts(arguments: Packed, thread: int, threads: int) -> None:
    args = arguments[0]
    scratch, own, tokens = args.space.scratch[thread], args.gathered[thread], args.space.counts[TOKENS]
    like = args.experts[0]
    clear_partials(scratch, tokens, like.down.columns)
    first, stop = share(like.up.rows, thread, threads, ROW_BLOCK)
    if first >= stop:
        return
    x, summed = prepare_inputs(like, scratch, tokens), summed_columns(like.down.columns)
    for expert in range(args.own_experts):
        count = _gather_tokens(args, expert, own)
        for index in range(count):
            token = own.tokens[index]
            copy(row(scratch.prepared, token), row(own.prepared, index), own.prepared.stride)
            if like.gate.prepared_apart:
                copy(row(scratch.prepared_gate, token), row(own.prepared_gate, index), own.prepared_gate.stride)
            copy(row(scratch.partial, token), row(own.partial, index), summed)
        if count:
            add_units(args.experts[expert], own, x, count, first, stop)
        for index in range(count):
            copy(row(own.partial, index), row(scratch.partial, own.tokens[index]), summed)
            tally_of(own, index)[ROUTED] += stop - first


@helper
def _gather_tokens(args: Mixture, expert: int, batch: Scratch) -> int:
    """Make ``batch`` the tokens that chose one of this process's experts. Returns how many they are."""
    count = 0
    for token in range(args.space.counts[TOKENS]):
        weights = at(row(args.weights, token), args.first_expert)
        if weights[expert] != 0:
            part = 0
            for earlier in range(expert):
                part += weights[earlier] != 0
            batch.tokens[count], batch.weights[count] = token, weights[expert]
            # A router that gives NaN takes every expert, which is more than there are parts.
            batch.gate_starts[count] = min(part, args.parts - 1) * args.part_columns
            count += 1
    return count
