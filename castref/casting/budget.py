"""Shapes a cast to its budget and its machine: its steps, the text that each stage takes, and its time."""

from dataclasses import replace
from typing import Any, NamedTuple

from castref.casting.options import GRADED_MAX_KL
from castref.casting.presets import Preset
from castref.data.scoring import DEFAULT_CONTEXT
from castref.train import planning
from castref.train import run as runs
from castref.train.recipes import DeepRecipe
from castref.train.run import Run
from castref.train.trainer import Plan
from castref_engine.checkpoint.castfile import stored_bytes

TRAINING_TOKENS = {"cpu": 131_072, "cuda": 4_194_304}  # by default
CALIBRATION_TOKENS = {"cpu": 16_384, "cuda": 131_072}  # a light cast's default, and what a deep one quantises on
REMEASURING_TOKENS = 4096  # on which a deep cast measures importance again as it trains
GATE_SETTLING_TOKENS = 4096
GRADED_TUNING_WORK = 12  # in forward passes: each step unpacks every matrix at three depths
_DEEP_SETTLING_TOKENS = {"cpu": 4096, "cuda": 32_768}
_LEAST_TOKENS, _SETTLING_TOKENS, _FITTING_TOKENS, _QUANTISING_TOKENS = 512, 2048, 16_384, 131_072
_IMPORTANCE_TOKENS = (4096, 16_384)  # the fewest and the most
_STARTING_SECONDS = 15
_GPU_PACE = 5e13  # multiply-adds a second: a third of what an H200 reaches in training
_GPU_WEIGHTS_PACE = 1.5e8  # weights a second that a cast on CUDA reads, sends to the card, quantises and writes
_QUANTISING_AT_ONCE = 4096  # tokens, on CUDA
_GRADING_TOKENS, _GRADING_AT_ONCE, _NEEDED_TUNING_TOKENS = 4096, 1024, 8192


class Budget(NamedTuple):
    """The steps of training or of a light cast's tuning, and how many of the first sequences each stage takes."""

    plan: Plan
    importance: int = 0
    settling: int = 0  # of thresholds
    quantising: int = 0  # a deep cast tunes on the same
    gate_fitting: int = 0
    loss_fitting: int = 0
    tuning: int = 0  # in a light cast, or in a graded one if it needs it
    grading: Plan = Plan(1, 0, 0, 1)  # the passes that measure a model to be graded, as one step

    @property
    def calibration(self) -> int:
        """The sequences that are kept for the stages to share."""
        return max(*self[1:-1], self.grading.sequences)  # type: ignore[return-value]


def default_tokens(preset: Preset, device: str) -> int:
    if preset.trains:
        return TRAINING_TOKENS[device]
    return 0 if preset.graded else CALIBRATION_TOKENS[device]


def held_out_share(preset: Preset) -> float:
    """Of the usual held-out text. A graded cast is in a hurry, and a cast for timing needs only a rough measure."""
    if preset.trains:
        return 0.25 if preset.options.tokens == 0 and not preset.earlier_tokens else 1.0
    return 0.25 if preset.graded else 1.0


def tuning_plan(preset: Preset, tokens: int, length: int, device: str) -> Plan:
    return replace(planning.make_plan(tokens, length, device, planning.TUNING), learning_rate=preset.tuning_rate)


def quantising_batch(plan: Plan, device: str) -> int:
    """The sequences that pass a layer together for its Hessians. With few, a card would wait for its launches."""
    roomy = device == "cuda" and not plan.recompute
    return max(plan.micro_batch, _QUANTISING_AT_ONCE // plan.length) if roomy else plan.micro_batch


def default_length(preset: Preset) -> int:
    usual = DEFAULT_CONTEXT if preset.recipe.fine_tunes else planning.LENGTH
    return preset.options.context or min(usual, preset.config.max_context)


def make_budget(preset: Preset, tokens: int, length: int, device: str) -> Budget:
    """For so many tokens, in sequences of about that length."""
    if not preset.graded:
        return _ungraded_budget(preset, tokens, length, device)
    grading = Plan(1, -(-_GRADING_TOKENS // length), length, max(1, _GRADING_AT_ONCE // length))
    if preset.trains:
        return _ungraded_budget(preset, tokens, length, device)._replace(grading=grading)
    plan = tuning_plan(preset, tokens, length, device)
    return Budget(plan, tuning=plan.steps * plan.sequences or max(1, _NEEDED_TUNING_TOKENS // length), grading=grading)


def _ungraded_budget(preset: Preset, tokens: int, length: int, device: str) -> Budget:
    options, recipe = preset.options, preset.recipe

    def count(tokens: int, most: int = 1 << 62) -> int:
        return min(most, max(1, tokens // length))

    if not preset.trains:
        plan = tuning_plan(preset, tokens, length, device)
        whole = max(plan.steps * plan.sequences, -(-_LEAST_TOKENS // length))
        importance = count(min(max(whole * length // 4, _IMPORTANCE_TOKENS[0]), _IMPORTANCE_TOKENS[1]), whole)
        return Budget(plan, importance, count(_SETTLING_TOKENS, whole), count(_QUANTISING_TOKENS, whole), tuning=whole)

    sizes = planning.TRAINING
    if isinstance(recipe, DeepRecipe) and recipe.step_tokens:
        sizes = sizes._replace(tokens=recipe.step_tokens, doubled_from=())
    plan = planning.make_plan(tokens, length, device, sizes)
    plan = replace(plan, sparsity=options.sparsity or 0.0, router_sparsity=options.router_sparsity)
    plan = replace(plan, l1=options.l1 or plan.l1)
    trained = plan.steps * plan.sequences
    fitting: dict[str, Any] = {"gate_fitting": count(_FITTING_TOKENS) * preset.new_gate}
    fitting["loss_fitting"] = count(_FITTING_TOKENS, trained) * recipe.needs_teacher
    if not preset.sparsifies:
        return Budget(plan, settling=count(GATE_SETTLING_TOKENS), **fitting)
    light = planning.make_plan(CALIBRATION_TOKENS[device], length, device, planning.TUNING)
    whole = count(_QUANTISING_TOKENS, light.steps * light.sequences)
    whole = min(whole, trained) if trained and options.minutes is None else whole
    importance = count(1 if recipe.fine_tunes else _IMPORTANCE_TOKENS[1], whole)  # a fine-tune keeps its thresholds
    return Budget(plan, importance, count(_DEEP_SETTLING_TOKENS[device], whole), whole, **fitting)


def work_of(preset: Preset, budget: Budget) -> dict[str, float]:
    """What each stage takes, in the time of one token's forward pass. It paces the bar, and a light cast's minutes."""
    plan, searches = budget.plan, preset.options.max_kl is not None
    tuned = budget.quantising * plan.length if preset.trains else plan.tokens
    quantises = preset.sparsifies and (preset.format.quantised or searches)
    work = {
        "preparing text": 1.3 * preset.sampled * budget.calibration * plan.length,
        "measuring": 2.5 * budget.importance * plan.length,
        "training": (4.5 + 1.3 * preset.sampled) * plan.tokens * preset.trains,
        "setting thresholds": (8 if searches else 3) * budget.settling * plan.length * (not preset.trains),
        "quantising": (1.5 * budget.quantising * plan.length + 8000) * quantises,
        "tuning": 3.3 * tuned * (quantises or not preset.trains),
        "evaluating": (6 if searches else 2.5) * runs.HELD_OUT_TOKENS,
    }
    if not preset.graded:
        return work
    held_out = runs.HELD_OUT_TOKENS * (1 if preset.options.eval_text else held_out_share(preset))
    return work | {
        "preparing text": work["preparing text"] * (not preset.built_in_text or plan.tokens > _NEEDED_TUNING_TOKENS),
        "measuring for depths": (3.3 if budget.grading.recompute else 2.7) * budget.grading.tokens,
        "fitting the probes": 0.1 * budget.grading.tokens,
        "setting thresholds": 0,
        "quantising": 2000,
        "estimating": 1.3 * held_out * (1 if preset.own_teacher and not preset.trains else 2),
        "tuning": GRADED_TUNING_WORK * plan.tokens * (not preset.trains),
        "evaluating": 2.5 * held_out,
    }


def tokens_within(preset: Preset, work: float, length: int, device: str) -> int:
    """About the largest budget of a light cast that takes no more than that work. It is at least one sequence."""
    tokens = length
    while True:
        more = make_budget(preset, tokens + tokens // 8 + length, length, device)
        if sum(work_of(preset, more).values()) > work:
            return tokens
        tokens = more.plan.tokens


def describe(run: Run, preset: Preset, budget: Budget) -> str:
    """What the cast will make, and about how long that takes."""
    options, where = preset.options, run.ops.device + f" on each of {run.world.size} ranks" * (run.world.size > 1)
    if preset.graded and not preset.trains:
        max_kl = options.max_kl or GRADED_MAX_KL
        goal = f"{options.bits} bits" if options.bits else f"the fewest bits within a KL of {max_kl}"
        what = f"a graded cast on {where}, at {goal}"
        what += f", tuned on {budget.plan.tokens:,} tokens" * bool(budget.plan.steps)
    else:
        what = f"a cast with the recipe {preset.recipe.name} on {where}, on {budget.plan.tokens:,} tokens"
    work = sum(work_of(preset, budget).values())
    seconds = work / _GPU_PACE + 1 / _GPU_WEIGHTS_PACE if run.ops.device == "cuda" else work / planning.host_pace()
    weights = preset.config.dense_weights + preset.config.tensors["embedding"].size
    minutes = round((_STARTING_SECONDS + weights * seconds) / 60)
    duration = f"about {minutes:,} minutes" if minutes > 1 else "about a minute"
    return f"making {what}: {stored_bytes(preset.result(preset.format)) / 1e6:,.0f} MB, in {duration}"
