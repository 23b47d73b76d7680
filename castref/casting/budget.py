"""Shapes a cast to its budget and its machine: its steps, the text that each stage takes, and its time and memory."""

from dataclasses import replace
from typing import NamedTuple

from castref.casting.gptq import OUTPUTS_AT_ONCE
from castref.casting.presets import Preset
from castref.data.scoring import DEFAULT_CONTEXT
from castref.data.sequences import sampling_bytes
from castref.train import planning
from castref.train import run as runs
from castref.train.recipes import DeepRecipe
from castref.train.run import Run
from castref.train.trainer import Plan
from castref_engine.checkpoint.castfile import layouts_of, stored_bytes
from castref_engine.host import require_memory
from castref_engine.memory import LARGEST_COPIED

TRAINING_TOKENS = {"cpu": 131_072, "cuda": 4_194_304}  # by default
CALIBRATION_TOKENS = {"cpu": 16_384, "cuda": 131_072}  # a light cast's default, and what a deep one quantises on
REMEASURING_TOKENS = 4096  # on which a deep cast measures importance again as it trains
GATE_SETTLING_TOKENS = 4096
_DEEP_SETTLING_TOKENS = {"cpu": 4096, "cuda": 32_768}
_LEAST_TOKENS, _SETTLING_TOKENS, _FITTING_TOKENS, _QUANTISING_TOKENS = 512, 2048, 16_384, 131_072
_IMPORTANCE_TOKENS = (4096, 16_384)  # the fewest and the most
_INTERPRETER_BYTES = 400 << 20


class Budget(NamedTuple):
    """The steps of training or of a light cast's tuning, and how many of the first sequences each stage takes."""

    plan: Plan
    importance: int = 0
    settling: int = 0  # of thresholds
    quantising: int = 0  # a deep cast tunes on the same
    gate_fitting: int = 0
    loss_fitting: int = 0
    tuning: int = 0  # in a light cast

    @property
    def calibration(self) -> int:
        """The sequences that are kept for the stages to share."""
        return max(self[1:])  # type: ignore[return-value]


def default_tokens(preset: Preset, device: str) -> int:
    return (TRAINING_TOKENS if preset.trains else CALIBRATION_TOKENS)[device]


def default_length(preset: Preset) -> int:
    usual = DEFAULT_CONTEXT if preset.recipe.fine_tunes else planning.LENGTH
    return preset.options.context or min(usual, preset.config.max_context)


def make_budget(preset: Preset, tokens: int, length: int, device: str) -> Budget:
    """For so many tokens, in sequences of about that length."""
    options, recipe = preset.options, preset.recipe

    def count(tokens: int, most: int = 1 << 62) -> int:
        return min(most, max(1, tokens // length))

    if not preset.trains:
        plan = planning.make_plan(tokens, length, device, planning.TUNING)
        plan = replace(plan, learning_rate=preset.settings["lr"])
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
    fitting = {"gate_fitting": count(_FITTING_TOKENS) * preset.new_gate}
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
    return {
        "preparing text": 1.3 * preset.sampled * budget.calibration * plan.length,
        "measuring": 2.5 * budget.importance * plan.length,
        "training": (4.5 + 1.3 * preset.sampled) * plan.tokens * preset.trains,
        "setting thresholds": (8 if searches else 3) * budget.settling * plan.length * (not preset.trains),
        "quantising": (1.5 * budget.quantising * plan.length + 8000) * quantises,
        "tuning": 3.3 * tuned * (quantises or not preset.trains),
        "evaluating": (6 if searches else 2.5) * runs.HELD_OUT_TOKENS,
    }


def tokens_within(preset: Preset, work: float, length: int, device: str) -> int:
    """About the largest budget of a light cast that takes no more than that work. It is at least one sequence."""
    tokens = length
    while True:
        more = make_budget(preset, tokens + tokens // 8 + length, length, device)
        if sum(work_of(preset, more).values()) > work:
            return tokens
        tokens = more.plan.tokens


def fit_memory(run: Run, preset: Preset, budget: Budget, longest: int | None = None) -> Budget:
    """With the fastest way of running its plan that fits. If sequences differ in length, the longest decides."""
    ops, plan = run.ops, budget.plan
    if ops.device == "cuda" and not preset.trains:
        # The host holds the quantised weights, and the embedding in float32 on its way there.
        on_host = stored_bytes(preset.result(preset.format)) + 12 * preset.config.tensors["embedding"].size
        require_memory("this cast", run.world.local_size * on_host)

    def peak_bytes(plan: Plan) -> int:
        return (
            _training_bytes(run, preset, plan) if preset.trains else _light_bytes(run, preset, plan, budget.quantising)
        )

    worst = plan if longest is None else replace(plan, length=longest, micro_batch=1)
    fitted = planning.fit_memory(worst, peak_bytes, ops, run.world)
    return budget._replace(plan=replace(fitted, length=plan.length))


def disk_bytes(preset: Preset, plan: Plan) -> int:
    """For the result, and two resume files, since one is written beside the one before it."""
    result = stored_bytes(preset.result(preset.format))
    if not preset.trains:
        return 3 * result
    optimiser = planning.state_bytes(preset.config, preset.recipe) * (plan.steps > 0)
    return result + 2 * max(optimiser, stored_bytes(preset.trained) + result * preset.sparsifies)


def _decoder_bytes(run: Run, preset: Preset, length: int) -> int:
    """The teacher's decoder, and its caches while it samples."""
    return stored_bytes(preset.source) + (preset.sampled > 0) * sampling_bytes(preset.config, length, run.ops.device)


def _training_bytes(run: Run, preset: Preset, plan: Plan) -> int:
    config, ops, ranks = preset.config, run.ops, run.world.size
    beside = _decoder_bytes(run, preset, default_length(preset))
    if preset.sparsifies:
        measured = min(REMEASURING_TOKENS, REMEASURING_TOKENS // ranks + plan.length, plan.micro_batch * plan.length)
        beside += 8 * measured * config.n_layers * config.d_model + 12 * ops.head_tokens * config.vocab_size
    quantised = preset.trained.format.quantised and plan.steps > 0
    return beside + planning.memory_bytes(config, preset.recipe, plan, ops, quantised, ranks)


def _light_bytes(run: Run, preset: Preset, plan: Plan, quantising: int) -> int:
    """An estimate of the peak on the device, which is that of the hungriest stage."""
    config, ops, result = preset.source.config, run.ops, preset.result(preset.format)
    operand = ops.operand_dtype.itemsize
    layer = max(sum(spec.size for spec in config.layer_tensors(index)) for index in range(config.n_layers))
    ends = sum(spec.size for spec in config.tensors.values() if spec.is_end)
    if ops.holds_frozen_weights:
        held = operand * (ends + 2 * config.n_layers * layer)
    else:
        held = operand * (ends + 2 * layer) + stored_bytes(result) * result.format.quantised

    tokens = plan.micro_batch * plan.length
    saved = 5 * config.d_model + 5 * config.query_size + config.n_heads * plan.length + 4 * config.widest_d_ff
    per_token = (3 if plan.recompute else config.n_layers + 3) * saved + 2 * config.n_layers * config.d_model
    tuning = 4 * tokens * per_token + 20 * min(tokens, ops.head_tokens) * config.vocab_size
    hessians = max((4 * own.n_experts + 28) * max(own.expert_units, own.d_model) ** 2 for own in config.layers)
    gptq = 4 * quantising * plan.length * config.d_model
    gptq += max(hessians, 24 * min(config.vocab_size, OUTPUTS_AT_ONCE) * config.d_model)
    evaluating = 2 * config.n_layers * layer
    if ops.device == "cpu":  # the decoder shares the large ones of the quantised matrices, and copies the rest
        sizes = [layout.nbytes for layout in layouts_of(result).values()]
        evaluating = sum(size for size in sizes if size <= LARGEST_COPIED or not result.format.quantised)
    working = held + planning.MARGIN * max(tuning, gptq, evaluating)
    return _INTERPRETER_BYTES + int(max(_decoder_bytes(run, preset, plan.length), working))
