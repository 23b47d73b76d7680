"""`cast`: the stages that make a model skip weights, in their order.

    calibrate -> train -> set thresholds -> quantise -> tune -> evaluate

The flags choose a `Preset`, which says which stages run, and with what. A stage takes values and returns a result. The
run's store keeps each result, and the work on the way to it, so a stage that was stopped goes on where it was.
Thresholds come before quantising because GPTQ calibrates on the inputs that they leave.
"""

import time
from dataclasses import replace
from typing import Any

from castref.casting.calibrate import calibrate, measure_importance
from castref.casting.evaluate import Result, deliver, evaluate_student, evaluate_trained
from castref.casting.models import open_models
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

    Returns metrics on held-out text, which ``eval_text`` describes: ``read``, ``sparsity``, ``kl`` and ``top1`` against
    the original, ``nll_before`` and ``nll_after``, and ``bytes_per_token``. Those of a fine-tune are against ``model``.

    A cast that is ruined, or misses ``max_kl``, raises `CastrefError` and leaves ``out`` as it was.
    """
    given, started = Options(**options), time.monotonic()
    with open_store(out, given) as store:
        asked = with_defaults(options, model, store.resumed)
        with open_run(out, asked, store) as run:
            preset = choose_preset(run, asked, model)
            result, training_seconds = _run_stages(run, preset)
            report = deliver(run, preset, result)
    return report | {"training_seconds": training_seconds if preset.trains else time.monotonic() - started}


def _run_stages(run: Run, preset: Preset) -> tuple[Result, float]:
    """The evaluated cast, and the seconds that its training took."""
    models = open_models(run, preset)
    calibration = calibrate(run, preset, models)
    if not preset.sparsifies:  # a gate-only cast gets its thresholds and its format as it trains
        trained = train(run, preset, models, calibration, None)
        return evaluate_trained(run, preset, models, calibration, trained), trained.seconds

    importance = measure_importance(run, preset, models, calibration)
    if preset.trains:
        trained = train(run, preset, models, calibration, importance)
    else:
        trained = Trained.untouched(run, preset, models, calibration)
    thresholds = set_thresholds(run, preset, models, calibration, importance)
    while True:
        student = quantise(run, preset, calibration, trained, thresholds)
        untuned = tune(run, preset, models, calibration, importance, thresholds, student)
        result = evaluate_student(run, preset, models, calibration, trained, student, untuned)
        wider = result.failure and wider_format(run, preset, models, calibration, trained, thresholds)
        if not wider:
            return result, trained.seconds
        run.progress.say(f"in {thresholds.format.name}, {result.failure}; trying {wider.name}")
        run.store.put("format", {"name": wider.name}, replacing=("quantise", "tune"))
        thresholds = replace(thresholds, format=wider)
        del student, result  # and their weights, before the next ones are made
