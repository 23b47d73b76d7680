"""`cast`: the stages that make a model skip weights, in their order.

    graded:  calibrate -> train -> measure and fit the probes -> quantise -> set the level -> tune -> evaluate
    others:  calibrate -> train -> set thresholds -> quantise -> tune -> evaluate

The flags choose a `Preset`, which says which stages run, and with what. A stage takes values and returns a result. The
run's store keeps each result, and the work on the way to it, so a stage that was stopped goes on where it was.
Rows of one width get their thresholds first because GPTQ calibrates on the inputs that they leave.
"""

import time
from dataclasses import replace
from typing import Any

from castref.casting.calibrate import Calibration, calibrate, measure_importance
from castref.casting.evaluate import Result, deliver, evaluate_checkpoint, evaluate_student
from castref.casting.graded import planes, sensitivity, setting, tuning
from castref.casting.importance import Importance
from castref.casting.models import Models, open_models
from castref.casting.options import Options, with_defaults
from castref.casting.presets import Preset, choose_preset
from castref.casting.quantise import quantise
from castref.casting.thresholds import set_thresholds, wider_format
from castref.casting.train import Trained, train
from castref.casting.tune import tune
from castref.train.run import Run, open_run, open_store
from castref_engine.checkpoint.sources import Source


def cast(model: Source, out: Source, **options: Any) -> dict[str, Any]:
    """Cast ``model`` and write it to ``out``. The keywords are the command's flags, as docs/casting.md gives them.

    Returns metrics on held-out text, which ``eval_text`` describes: ``bits``, ``read``, ``sparsity``, ``kl`` and
    ``top1`` against the original, ``nll_before``, ``nll_after`` and ``bytes_per_token``. Those of a fine-tune are
    against ``model``.

    A cast that is ruined, or misses ``max_kl``, raises `CastrefError` and leaves ``out`` as it was.
    """
    given, started = Options(**options), time.monotonic()
    with open_store(out, given) as store:
        asked = with_defaults(options, model, store.resumed)
        with open_run(out, asked, store) as run:
            preset = choose_preset(run, asked, model)
            result, trained = _run_stages(run, preset)
            report = deliver(run, preset, result, trained)
    return report | {"training_seconds": trained.seconds if preset.trains else time.monotonic() - started}


def _run_stages(run: Run, preset: Preset) -> tuple[Result, Trained]:
    """The evaluated cast, and the model that was quantised for it."""
    models = open_models(run, preset)
    calibration = calibrate(run, preset, models)
    importance = measure_importance(run, preset, models, calibration) if preset.sparsifies else None
    if preset.trains:
        trained = train(run, preset, models, calibration, importance)
    else:
        trained = Trained.untouched(run, preset, models, calibration)
    if preset.graded:
        result = _make_graded(run, preset, models, calibration, trained)
    elif importance:
        result = _make_sparsified(run, preset, models, calibration, trained, importance)
    else:  # a gate-only cast gets its thresholds and its format as it trains
        result = evaluate_checkpoint(run, preset, models, calibration, trained.model.checkpoint)
    return result, trained


def _make_graded(run: Run, preset: Preset, models: Models, calibration: Calibration, trained: Trained) -> Result:
    measured = sensitivity.measure(run, preset, calibration, trained.model)
    graded = planes.quantise(run, preset, trained, measured)
    yardstick = setting.estimate(run, preset, models, calibration, trained.model, graded)
    result = setting.set_level(run, preset, calibration, graded, yardstick)
    if not preset.recipe.needs_teacher:  # its dial is against the trained model, and its report against the original
        return evaluate_checkpoint(run, preset, models, calibration, result.checkpoint)
    if not tuning.is_wanted(run, preset, calibration, result, yardstick):
        return result
    tuned = tuning.tune(run, preset, models, calibration, measured, result.checkpoint)
    return setting.better(preset, yardstick, result, setting.set_level(run, preset, calibration, tuned, yardstick))


def _make_sparsified(
    run: Run, preset: Preset, models: Models, calibration: Calibration, trained: Trained, importance: Importance
) -> Result:
    thresholds = set_thresholds(run, preset, models, calibration, importance)
    while True:
        student = quantise(run, preset, calibration, trained, thresholds)
        untuned = tune(run, preset, models, calibration, importance, thresholds, student)
        result = evaluate_student(run, preset, models, calibration, trained, student, untuned)
        wider = result.failure and wider_format(run, preset, models, calibration, trained, thresholds)
        if not wider:
            return result
        run.progress.say(f"in {thresholds.format.name}, {result.failure}; trying {wider.name}")
        run.store.put("format", {"name": wider.name}, replacing=("quantise", "tune"))
        thresholds = replace(thresholds, format=wider)
        del student, result  # and their weights, before the next ones are made
