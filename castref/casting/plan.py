"""Shapes a light cast to its budget and its machine, before any work is done."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from castref.casting.gptq import OUTPUTS_AT_ONCE
from castref.data.sequences import sampling_bytes
from castref.train.network.transformer import Network
from castref.train.ops.plain import Ops
from castref.train.steps.planning import first_that_fits
from castref.train.steps.trainer import Plan
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.castfile import layouts_of, stored_bytes
from castref_engine.checkpoint.formats import GroupedFormat
from castref_engine.host import require_memory
from castref_engine.memory import LARGEST_COPIED
from castref_engine.world import World

DEFAULT_TOKENS = {"cpu": 16_384, "cuda": 131_072}
_STEP_TOKENS = 512  # up to a budget of 65,536
_MICRO_TOKENS = {"cpu": 512, "cuda": 2048}
_LEAST_TOKENS, _SETTLING_TOKENS, _ROUNDING_TOKENS = 512, 2048, 131_072
_MARGIN, _INTERPRETER_BYTES = 1.15, 400 << 20


class Windows(NamedTuple):
    """How many of the text's first windows each stage takes."""

    sampled: int
    measuring: int
    settling: int
    rounding: int


class Work(NamedTuple):
    """What each stage takes, in the time of one token's forward pass. It paces the bar and `--minutes`."""

    sampling: float
    measuring: float
    steering: float
    rounding: float
    tuning: float
    judging: float


def make_plan(tokens: int, length: int, rate: float, device: str) -> Plan:
    """The tuning steps. A step doubles as the budget grows fourfold."""
    step_tokens = _STEP_TOKENS << sum(tokens > 65_536 * 4**power for power in range(3))
    windows = max(1, min(step_tokens, tokens) // length)
    micro_windows = min(windows, max(1, _MICRO_TOKENS[device] // length))
    return Plan(-(-tokens // (windows * length)), windows, length, micro_windows, rate, 0.0)


def windows_of(plan: Plan, calibrated: bool) -> Windows:
    """``calibrated`` says whether the layers' rounding needs text, and not the rough head's alone."""
    count = max(plan.steps * plan.windows, -(-_LEAST_TOKENS // plan.length))

    def at_most(tokens: int) -> int:
        return min(count, max(1, tokens // plan.length))

    measuring = at_most(min(max(count * plan.length // 4, 4096), 16_384))
    return Windows(count, measuring, at_most(_SETTLING_TOKENS), at_most(_ROUNDING_TOKENS) if calibrated else measuring)


def work_of(plan: Plan, sampled_share: float, held_out_tokens: int, searching: bool) -> Work:
    """``searching`` says whether the level is searched for by its KL."""
    windows, length = windows_of(plan, calibrated=True), plan.length
    return Work(
        sampling=1.3 * sampled_share * windows.sampled * length,
        measuring=2.5 * windows.measuring * length,
        steering=(8 if searching else 3) * windows.settling * length,
        rounding=1.5 * windows.rounding * length + 8000,
        tuning=3.3 * plan.steps * plan.step_tokens,
        judging=(6 if searching else 2.5) * held_out_tokens,
    )


def forward_pace(network: Network, plan: Plan) -> float:
    """The tokens a second of a forward pass."""
    tokens = network.ops.xp.zeros((plan.micro_windows, plan.length), np.int64)
    for _ in range(2):  # the first compiles
        started = time.perf_counter()
        for logits in network.logits(network.last_residual(tokens)):
            float(logits[0, 0])  # which waits for the device
    return tokens.size / (time.perf_counter() - started)


def tokens_within(affordable: float, length: int, device: str, work: Callable[[Plan], Work]) -> int:
    """About the largest budget whose work is affordable. It is at least one window."""
    budget = length
    while True:
        more = make_plan(budget + budget // 8 + length, length, 0.0, device)
        if sum(work(more)) > affordable:
            return budget
        budget = more.steps * more.step_tokens


def fit_memory(plan: Plan, source: Checkpoint, result: Checkpoint, sampled: bool, ops: Ops, world: World) -> Plan:
    """The fastest way of running the plan that fits. A job that does not fit at all is refused."""
    if ops.device == "cuda":  # the host holds the rounded weights, and the embedding in float32 on its way there
        on_host = stored_bytes(result) + 12 * source.config.tensors["embedding"].size
        require_memory("this cast", world.local_size * on_host)
    options = (plan, replace(plan, recompute=True), replace(plan, recompute=True, micro_windows=1))
    return first_that_fits(options, lambda option: memory_bytes(option, source, result, sampled, ops), ops, world)


def memory_bytes(plan: Plan, source: Checkpoint, result: Checkpoint, sampled: bool, ops: Ops) -> int:
    """An estimate of the peak on the device, which is that of the hungriest stage."""
    config, operand = source.config, ops.operand_dtype.itemsize
    layer = max(sum(spec.size for spec in config.layer_tensors(index)) for index in range(config.n_layers))
    ends = sum(spec.size for spec in config.tensors.values() if spec.is_end)
    if ops.holds_frozen_weights:
        held = operand * (ends + 2 * config.n_layers * layer)
    else:
        held = operand * (ends + 2 * layer) + (stored_bytes(result) if isinstance(result.format, GroupedFormat) else 0)

    tokens, streams = plan.micro_windows * plan.length, windows_of(plan, True).rounding * plan.length * config.d_model
    saved = 5 * config.d_model + 5 * config.query_size + config.n_heads * plan.length + 4 * config.widest_d_ff
    per_token = (3 if plan.recompute else config.n_layers + 3) * saved + 2 * config.n_layers * config.d_model
    tuning = 4 * tokens * per_token + 20 * min(tokens, ops.head_tokens) * config.vocab_size
    factorising = max((4 * own.n_experts + 28) * max(own.expert_units, own.d_model) ** 2 for own in config.layers)
    rounding = 4 * streams + max(factorising, 24 * min(config.vocab_size, OUTPUTS_AT_ONCE) * config.d_model)
    judging = 2 * config.n_layers * layer
    if ops.device == "cpu":  # the decoder shares the large ones of the rounded matrices, and copies the rest
        sizes = [layout.nbytes for layout in layouts_of(result).values()]
        judging = sum(size for size in sizes if size <= LARGEST_COPIED or not isinstance(result.format, GroupedFormat))
    sampling = stored_bytes(source) + (sampling_bytes(config, plan.length, ops.device) if sampled else 0)
    return _INTERPRETER_BYTES + int(max(sampling, held + _MARGIN * max(tuning, rounding, judging)))
