"""Estimates a cast's memory and disk space, and chooses the fastest way of running it that fits."""

from dataclasses import replace

from castref.casting.budget import REMEASURING_TOKENS, Budget, default_length, quantising_batch
from castref.casting.gptq import OUTPUTS_AT_ONCE
from castref.casting.presets import Preset
from castref.data.sequences import sampling_bytes
from castref.train import planning
from castref.train.run import Run
from castref.train.trainer import Plan
from castref_engine.checkpoint.castfile import layouts_of, stored_bytes
from castref_engine.config import ModelConfig
from castref_engine.host import require_memory
from castref_engine.memory import LARGEST_COPIED

_INTERPRETER_BYTES = 400 << 20
_BESIDE_GRADED = 2 * 10**9  # what a graded cast may take beside its result


def fit_memory(run: Run, preset: Preset, budget: Budget, longest: int | None = None) -> Budget:
    """With the fastest way of running its plan that fits. If sequences differ in length, the longest decides."""
    ops, plan = run.ops, budget.plan
    if preset.graded:
        worst = budget.grading if longest is None else replace(budget.grading, length=longest, micro_batch=1)
        budget = budget._replace(grading=replace(_fit_grading(run, preset, worst), length=plan.length))
        if not preset.trains and not plan.steps:
            return budget
    if ops.device == "cuda" and not preset.trains:
        # The host holds the quantised weights, and the embeddings on their way to the card.
        on_host = (
            stored_bytes(preset.result(preset.format))
            + 12 * preset.config.tensors["embedding"].size
            + 2 * preset.config.vocab_size * preset.config.layer_embedding_size
        )
        require_memory("this cast", run.world.local_size * on_host)

    def peak_bytes(plan: Plan) -> int:
        return (
            _training_bytes(run, preset, plan) if preset.trains else _light_bytes(run, preset, plan, budget.quantising)
        )

    worst = plan if longest is None else replace(plan, length=longest, micro_batch=1)
    fitted = planning.fit_memory(worst, peak_bytes, ops, run.world)
    return budget._replace(plan=replace(fitted, length=plan.length))


def disk_bytes(preset: Preset, budget: Budget) -> int:
    """For the result, and two resume files, since one is written beside the one before it."""
    result = stored_bytes(preset.result(preset.format))
    if not preset.trains:
        return result + 2 * (_feature_bytes(preset.config, budget.grading) if preset.graded else result)
    optimiser = planning.state_bytes(preset.config, preset.recipe) * (budget.plan.steps > 0)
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
    layer = _layer_weights(config)
    ends = sum(spec.size for spec in config.tensors.values() if spec.is_end)
    if ops.holds_frozen_weights:
        held = operand * (ends + 2 * config.n_layers * layer)
    else:
        held = operand * (ends + 2 * layer) + stored_bytes(result) * result.format.quantised

    tokens = plan.micro_batch * plan.length
    saved = _saved_values(config, plan.length)
    per_token = (3 if plan.recompute else config.n_layers + 3) * saved + 2 * config.n_layers * config.d_model
    tuning = (
        4 * tokens * (per_token + planning.further_values(config))
        + 20 * min(tokens, ops.head_tokens) * config.vocab_size
    )
    streams = 4 * quantising * plan.length * (config.d_model + config.layer_embedding_size)
    gptq = streams + _quantising_bytes(preset, plan, ops.device)
    evaluating = 2 * config.n_layers * layer
    if ops.device == "cpu":  # the decoder shares the large ones of the quantised matrices, and copies the rest
        sizes = [layout.nbytes for layout in layouts_of(result).values()]
        evaluating = sum(size for size in sizes if size <= LARGEST_COPIED or not result.format.quantised)
    working = held + planning.MARGIN * max(tuning, gptq, evaluating)
    return _INTERPRETER_BYTES + int(max(_decoder_bytes(run, preset, plan.length), working))


def _quantising_bytes(preset: Preset, plan: Plan, device: str) -> int:
    """The most that one step of quantising takes, beside the weights and the text's residual stream."""
    config, layouts = preset.source.config, layouts_of(preset.source)
    squares = [(own.n_experts, max(own.expert_units, own.d_model) ** 2 * (not preset.graded)) for own in config.layers]
    head = 24 * min(config.vocab_size, OUTPUTS_AT_ONCE) * config.d_model
    if device == "cpu":
        return max(head, *((4 * experts + 28) * size for experts, size in squares))
    # A card holds each expert's Hessian and its feedback, and converts matrices itself.
    factorising = max((8 * experts + 24) * size for experts, size in squares)
    hessians = max(8 * experts * size for experts, size in squares)
    passing = 6 * quantising_batch(plan, device) * plan.length * _saved_values(config, plan.length)
    converting = max(24 * spec.size for spec in config.tensors.values() if spec.is_matrix and spec.layer is not None)
    ends = head + 2 * layouts[config.head_name].nbytes
    return max(factorising, hessians + max(passing, converting), ends)


def _fit_grading(run: Run, preset: Preset, plan: Plan) -> Plan:
    """Measuring comes before the result exists, so it has that room too. To run each layer twice is the last resort."""
    result, least = stored_bytes(preset.result(preset.format)), replace(plan, micro_batch=1, recompute=True)
    room = result + _BESIDE_GRADED
    if run.ops.device == "cpu":
        require_memory("this cast", run.world.local_size * min(room, result + _grading_bytes(run, preset, least)))
    else:
        room = run.ops.memory_limit() or room
    counts = [plan.micro_batch >> shift for shift in range(plan.micro_batch.bit_length())]
    ways = [replace(plan, micro_batch=count, recompute=twice) for twice in (False, True) for count in counts]
    return next((way for way in ways if _grading_bytes(run, preset, way) <= room), ways[-1])


def _grading_bytes(run: Run, preset: Preset, plan: Plan) -> int:
    """The peak on the device while a model is measured."""
    config, ops, tokens = preset.config, run.ops, plan.micro_batch * plan.length
    ends = sum(spec.size for spec in config.tensors.values() if spec.is_end)
    held = 2 * ends + (2 * config.n_layers if ops.holds_frozen_weights else 6) * _layer_weights(config)
    kept = (3 if plan.recompute else config.n_layers + 3) * _saved_values(config, plan.length)
    kept += planning.further_values(config)
    passing = (
        4 * tokens * (kept + config.n_layers * config.d_model) + 8 * min(tokens, ops.head_tokens) * config.vocab_size
    )
    return _INTERPRETER_BYTES + held + passing + _feature_bytes(config, plan)


def _feature_bytes(config: ModelConfig, grading: Plan) -> int:
    """The blocks' inputs, which the probes are fitted to."""
    return 2 * grading.tokens * config.n_layers * config.d_model


def _layer_weights(config: ModelConfig) -> int:
    return max(sum(spec.size for spec in config.layer_tensors(index)) for index in range(config.n_layers))


def _saved_values(config: ModelConfig, length: int) -> int:
    """What a layer keeps of each token for its backward pass."""
    mixer = max(5 * own.query_size for own in config.layers)
    return 5 * config.d_model + mixer + config.n_heads * length + 4 * config.widest_d_ff
