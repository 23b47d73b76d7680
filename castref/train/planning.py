"""Divides a token budget into optimiser steps that fit the machine, before any work is done."""

import time
import timeit
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from castref.train.network.delta_rule import CHUNK
from castref.train.network.transformer import Network
from castref.train.ops.plain import Ops
from castref.train.optimisers import stack_count
from castref.train.recipes import Recipe
from castref.train.trainer import Plan, Trainer
from castref_engine.config import ModelConfig
from castref_engine.errors import CastrefError
from castref_engine.world import World

LENGTH = 256  # of a sequence, unless the user gives another
MARGIN = 1.15  # on an estimate of memory, for temporaries and the allocator


class StepSizes(NamedTuple):
    """A long run has steps to spare, and a GPU is faster on large ones, so a step grows with the budget."""

    tokens: int  # of a step, in a short run
    doubled_from: tuple[int, ...]  # the budgets at which it doubles
    micro_tokens: dict[str, int]  # that run at once, by device


TRAINING = StepSizes(2048, (4_000_000, 16_000_000, 64_000_000, 256_000_000), {"cpu": 1024, "cuda": 8192})
TUNING = StepSizes(512, (65_537, 262_145, 1_048_577), {"cpu": 512, "cuda": 2048})


def make_plan(tokens: int, length: int, device: str, sizes: StepSizes) -> Plan:
    """Whole steps of whole sequences, with at least so many tokens in all."""
    step_tokens = sizes.tokens << sum(tokens >= budget for budget in sizes.doubled_from)
    sequences = max(1, min(step_tokens, tokens or step_tokens) // length)
    micro_batch = min(sequences, max(1, sizes.micro_tokens[device] // length))
    return Plan(-(-tokens // (sequences * length)), sequences, length, micro_batch)


def fit_memory(plan: Plan, peak_bytes: Callable[[Plan], int], ops: Ops, world: World) -> Plan:
    """The fastest way of running the plan whose peak fits the device, beside any other ranks there."""
    largest = min(plan.micro_batch, -(-plan.sequences // world.size))
    least = max(1, min(largest, TRAINING.micro_tokens["cpu"] // plan.length))
    options = [replace(plan, micro_batch=largest >> shift) for shift in range(4) if largest >> shift >= least]
    options += [replace(plan, micro_batch=count, recompute=True) for count in (least, 1)]
    limit, copies = ops.memory_limit(), world.local_size if ops.device == "cpu" else 1
    for option in options:
        needed = copies * peak_bytes(option)
        if limit is None or needed <= limit:
            return option
    where = "the GPU has" if ops.device == "cuda" else "this system allows"
    raise CastrefError(
        f"this run needs about {needed / 1e9:.1f} GB of memory, but {where} {(limit or 0) / 1e9:.1f} GB; "
        "give a shorter --context, or run it on a larger machine and decode here"
    )


def peak_learning_rate(recipe: Recipe, student: Network, steps: int) -> float:
    """In proportion to the weights' size, and lower for runs long enough not to need haste."""
    return recipe.relative_rate * student.parameters.matrix_rms() * min(1.0, (512 / steps) ** 0.3)


def training_pace(student: Network, teacher: Network | None, recipe: Recipe, plan: Plan, world: World) -> float:
    """The tokens a second of an optimiser step. The student is of no use afterwards."""
    trainer = Trainer(student, teacher, recipe, replace(plan, learning_rate=0.0), world)
    tokens = np.random.default_rng(0).integers(student.config.vocab_size, size=(plan.sequences, plan.length + 1))
    # The first steps compile, which on the CPU a very short one does as well, and on a GPU record a graph.
    for sequences in [tokens] * 4 if student.ops.device == "cuda" else [tokens[:, :3], tokens]:
        started = time.perf_counter()
        trainer.step(sequences)
    return plan.step_tokens / (time.perf_counter() - started)


def forward_pace(network: Network, plan: Plan) -> float:
    """The tokens a second of a forward pass."""
    tokens = network.ops.xp.zeros((plan.micro_batch, plan.length), np.int64)
    for _ in range(2):  # the first compiles
        started = time.perf_counter()
        for logits in network.logits(network.last_residual(tokens)):
            float(logits[0, 0])  # which waits for the device
    return tokens.size / (time.perf_counter() - started)


def host_pace() -> float:
    """The multiply-adds a second of a large matrix product on the CPU. It compiles nothing, so it is quick to learn."""
    matrix = np.ones((1024, 1024), np.float32)
    return matrix.size * len(matrix) / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=3))


def parameter_counts(config: ModelConfig, recipe: Recipe) -> tuple[int, int]:
    """The number of a model's values, and the number of those that the recipe trains."""
    total = sum(spec.size for spec in config.tensors.values())
    ends = sum(spec.size for spec in config.tensors.values() if spec.is_end)
    return total, total if recipe.train_embeddings else total - ends


def state_bytes(config: ModelConfig, recipe: Recipe) -> int:
    """The bytes of the trained weights and the optimiser's moments, which a resume file holds."""
    return 4 * parameter_counts(config, recipe)[1] * (2 if recipe.optimiser == "muon" else 3)


def memory_bytes(config: ModelConfig, recipe: Recipe, plan: Plan, ops: Ops, quantised: bool, ranks: int = 1) -> int:
    """An estimate of the trainer's peak memory on the fullest of so many ranks, in bytes."""
    passing = _pass_bytes(config, recipe, plan, ops) + (plan.steps > 0) * _muon_bytes(config, recipe, ops, ranks)
    return int(_held_bytes(config, recipe, plan, ops, quantised, ranks) + MARGIN * passing)


def _held_bytes(config: ModelConfig, recipe: Recipe, plan: Plan, ops: Ops, quantised: bool, ranks: int) -> int:
    """The student's and the teacher's weights, the gradient and the optimiser's state."""
    (total, trained), operand = parameter_counts(config, recipe), ops.operand_dtype.itemsize
    layer = sum(spec.size for spec in config.tensors.values() if spec.is_matrix and spec.layer is not None)
    layer //= config.n_layers  # on average
    others = layer * (config.n_layers - _own_layers(config, ranks))  # what other ranks hold in this one's place
    held = 4 * (total - others) + operand * total * (quantised or ops.device == "cuda" or ranks > 1)
    if not plan.steps:
        return held
    second_moments = trained - (layer * config.n_layers if recipe.on(ops.device).optimiser == "muon" else others)
    held += 8 * (trained - others) + 4 * second_moments
    if ranks > 1:  # one layer's gradient on its way to its owner, and one layer of a resume file
        held += 8 * layer
    if recipe.needs_teacher:
        held += operand * (total if ops.holds_frozen_weights else total - layer * (config.n_layers - 1))
        held += operand * config.n_layers * config.d_model**2  # the residual stream's metrics
    return held


def _own_layers(config: ModelConfig, ranks: int) -> int:
    return -(-config.n_layers // ranks)


def _pass_bytes(config: ModelConfig, recipe: Recipe, plan: Plan, ops: Ops) -> int:
    """The activations and the logits of one micro-batch."""
    d_model, d_ff, tokens = config.d_model, config.widest_d_ff, plan.micro_batch * plan.length
    qkv_size, query_size = (max(getattr(own, name) for own in config.layers) for name in ("qkv_size", "query_size"))
    operands = 3 * d_model + qkv_size + query_size + config.n_heads * plan.length + d_ff
    floats = 2 * d_model + (3 if config.experts else 2) * d_ff + config.qk_norm * qkv_size
    floats += (2 * d_model if config.changes_outputs else 0) + (
        config.n_heads * plan.length if config.attention_cap else 0
    )
    layer = ops.operand_dtype.itemsize * operands + 4 * floats
    kept = config.n_layers if plan.steps and not plan.recompute else 0
    streams = (1 + recipe.needs_teacher) * config.n_layers - kept  # those of the kept layers are counted there
    logits = 20 * min(tokens, ops.head_tokens) * config.vocab_size * (plan.steps > 0)
    return tokens * ((kept + 3) * layer + 4 * streams * d_model + 4 * further_values(config)) + logits


def further_values(config: ModelConfig) -> int:
    """What a pass holds of each token for the layers' own embeddings, and while a DeltaNet runs backward."""
    values = 6 * config.layer_embedding_size
    if delta := config.delta_net:  # each head has some ten of each of its vectors, and of its rows of a chunk
        by_head = 10 * (delta.key_dim + delta.value_dim + CHUNK) + 3 * delta.key_dim * delta.value_dim // CHUNK
        values += delta.value_heads * by_head + 5 * delta.channels
    return values


def _muon_bytes(config: ModelConfig, recipe: Recipe, ops: Ops, ranks: int) -> int:
    """What Muon needs for a stack. It comes on top of the pass's memory, which is kept for the next pass."""
    if recipe.on(ops.device).optimiser != "muon":
        return 0
    sizes, operand = [0], ops.operand_dtype.itemsize
    for spec in config.tensors.values():
        if spec.is_matrix and spec.layer is not None:
            count = min(_own_layers(config, ranks), stack_count(ops, spec.size))
            sizes.append(count * (2 * operand * spec.size + (8 + 4 * operand) * min(spec.shape) ** 2))
    return max(sizes)
