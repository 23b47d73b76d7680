"""Shapes a run to its budget and its machine, before any work is done."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from castref.train.network.transformer import Network
from castref.train.ops.plain import Ops
from castref.train.recipes import Recipe
from castref.train.steps.trainer import Plan, Trainer
from castref_engine.config import ModelConfig
from castref_engine.errors import CastrefError
from castref_engine.tensors import Role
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
    ends = sum(spec.size for spec in config.tensors.values() if spec.role in (Role.EMBEDDING, Role.HEAD))
    return total, total if recipe.train_embeddings else total - ends


def state_bytes(config: ModelConfig, recipe: Recipe) -> int:
    """The bytes of the trained weights and the optimiser's moments, which a resume file holds."""
    return 4 * parameter_counts(config, recipe)[1] * (2 if recipe.optimiser == "muon" else 3)


def memory_bytes(config: ModelConfig, recipe: Recipe, plan: Plan, ops: Ops, quantised: bool) -> int:
    """An estimate of the trainer's peak memory, in bytes."""
    total, trained = parameter_counts(config, recipe)
    copy = ops.operand_dtype.itemsize * (quantised or ops.device == "cuda")
    fixed, tokens = (4 + copy) * total, plan.micro_windows * plan.length
    if plan.steps:
        fixed += state_bytes(config, recipe) + recipe.needs_teacher * (4 + 2 * (ops.device == "cuda")) * total
        fixed += recipe.needs_teacher * 4 * config.n_layers * config.d_model**2  # the residual stream's metrics
        fixed += 20 * min(tokens, ops.head_tokens) * config.vocab_size
    width = config.n_heads * config.head_dim
    layer = 4 * config.d_model + 5 * width + config.n_heads * plan.length + (5 if config.experts else 3) * config.d_ff
    kept = config.n_layers if plan.steps and not plan.recompute else 0
    per_token = (kept + 3) * layer + 2 * config.n_layers * config.d_model
    return int(fixed + 4 * trained * (plan.steps > 0) + _MARGIN * 4 * tokens * per_token)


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
        options, lambda each: memory_bytes(config, recipe, each, ops, quantised) + beside, ops, world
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
