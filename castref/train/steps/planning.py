"""Shapes a run to its budget and its machine, before any work is done."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from castref.train.network.transformer import Network
from castref.train.ops.plain import Ops
from castref.train.recipes import Recipe
from castref.train.steps.optimisers import stack_count
from castref.train.steps.trainer import Plan, Trainer
from castref_engine.config import ModelConfig
from castref_engine.errors import CastrefError
from castref_engine.world import ALONE, World

DEFAULT_TOKENS = {"cpu": 131_072, "cuda": 4_194_304}
PRETRAINING_TOKENS = 8_388_608
LENGTH = 256
_STEP_TOKENS = 2048  # up to a budget of four million
_MICRO_TOKENS = {"cpu": 1024, "cuda": 8192}
_MARGIN = 1.15  # for temporaries and the allocator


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
    return int(_held_bytes(config, recipe, plan, ops, quantised, ranks) + _MARGIN * passing)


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
    d_model, d_ff, tokens = config.d_model, config.widest_d_ff, plan.micro_windows * plan.length
    operands = 3 * d_model + config.qkv_size + config.query_size + config.n_heads * plan.length + d_ff
    floats = 2 * d_model + (3 if config.experts else 2) * d_ff + config.qk_norm * config.qkv_size
    floats += (2 * d_model if config.changes_outputs else 0) + (
        config.n_heads * plan.length if config.attention_cap else 0
    )
    layer = ops.operand_dtype.itemsize * operands + 4 * floats
    kept = config.n_layers if plan.steps and not plan.recompute else 0
    streams = (1 + recipe.needs_teacher) * config.n_layers - kept  # those of the kept layers are counted there
    logits = 20 * min(tokens, ops.head_tokens) * config.vocab_size * (plan.steps > 0)
    return tokens * ((kept + 3) * layer + 4 * streams * d_model) + logits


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


def make_plan(tokens: int, length: int, sparsity: float, device: str) -> Plan:
    """Divide a token budget into steps.

    A step doubles as the budget grows fourfold: a long run has steps to spare, and a GPU is faster on large ones.
    """
    step_tokens = _STEP_TOKENS << sum(tokens >= 4**power * 10**6 for power in range(1, 5))
    windows = max(1, min(step_tokens, tokens or step_tokens) // length)
    micro_windows = min(windows, max(1, _MICRO_TOKENS[device] // length))
    return Plan(-(-tokens // (windows * length)), windows, length, micro_windows, 0.0, sparsity)


def fit_memory(
    config: ModelConfig, recipe: Recipe, plan: Plan, ops: Ops, quantised: bool, beside: int, world: World = ALONE
) -> Plan:
    """The fastest way of running the plan that fits, with ``beside`` bytes taken by other things."""
    plan = replace(plan, micro_windows=min(plan.micro_windows, -(-plan.windows // world.size)))
    least = max(1, min(plan.micro_windows, _MICRO_TOKENS["cpu"] // plan.length))
    halved = [plan.micro_windows >> shift for shift in range(4) if plan.micro_windows >> shift >= least]
    options = [replace(plan, micro_windows=count) for count in halved]
    options += [replace(plan, recompute=True, micro_windows=count) for count in (least, 1)]
    return first_that_fits(
        options, lambda each: memory_bytes(config, recipe, each, ops, quantised, world.size) + beside, ops, world
    )


def first_that_fits(options: Sequence[Plan], bytes_for: Callable[[Plan], int], ops: Ops, world: World) -> Plan:
    """The first of the plans whose peak fits the device, beside any other ranks there. If none does, an error."""
    limit, copies = ops.memory_limit(), world.local_size if ops.device == "cpu" else 1
    for option in options:
        needed = copies * bytes_for(option)
        if limit is None or needed <= limit:
            return option
    where = "the GPU has" if ops.device == "cuda" else "this system allows"
    raise CastrefError(
        f"this cast needs about {needed / 1e9:.1f} GB of memory, but {where} {(limit or 0) / 1e9:.1f} GB; "
        f"cast on a larger machine, and decode here"
    )


def peak_rate(recipe: Recipe, student: Network, steps: int) -> float:
    """The peak learning rate: in proportion to the weights' size, and lower for runs long enough not to need haste."""
    return recipe.relative_rate * student.parameters.matrix_rms() * min(1.0, (512 / steps) ** 0.3)


def measure_pace(student: Network, teacher: Network | None, recipe: Recipe, plan: Plan, world: World) -> float:
    """Tokens a second, from steps at a rate of zero, which leave the model as it was."""
    thresholds = student.parameters.thresholds.copy()
    trainer = Trainer(student, teacher, recipe, replace(plan, rate=0.0), world)
    windows = np.random.default_rng(0).integers(student.config.vocab_size, size=(plan.windows, plan.length + 1))
    # The first steps compile, which on the CPU a very short one does as well, and on a GPU record a graph.
    for batch in [windows] * 4 if student.ops.device == "cuda" else [windows[:, :3], windows]:
        started = time.perf_counter()
        trainer.step(batch)
    student.parameters.thresholds[:] = thresholds
    return plan.step_tokens / (time.perf_counter() - started)
