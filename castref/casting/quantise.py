"""The stage that quantises a model a layer at a time, on the inputs that each matrix really gets."""

from castref.casting.calibrate import Calibration
from castref.casting.models import Student
from castref.casting.presets import Preset
from castref.casting.rounding import Rounding
from castref.casting.thresholds import Thresholds
from castref.casting.train import Trained
from castref.train.run import Run
from castref_engine.checkpoint.formats import INT8
from castref_engine.tensors import Role


def quantise(run: Run, preset: Preset, calibration: Calibration, trained: Trained, thresholds: Thresholds) -> Student:
    """The model with those thresholds, in their format."""
    store, budget, result = run.store, calibration.budget, preset.result(thresholds.format)
    student = Student(trained.model, result, thresholds.at_zero, thresholds.level)
    if not result.format.quantised:
        return student
    run.progress.stage("quantising")
    names: dict[int | None, list[str]] = {}
    for spec in result.config.tensors.values():
        if spec.quantised or spec.role is Role.ROUGH_HEAD:
            names.setdefault(spec.layer, []).append(spec.name)
    if "quantise.embedding" not in store:  # which comes last
        head_only = result.format is INT8 and not preset.trains  # only the low-bit head is calibrated
        own = calibration.batches(budget.importance if head_only else budget.quantising, run.world)
        quantiser = Rounding(student, result, own, preset.calibrated_recipe.damping, run.world)
        for layer in run.progress.each(range(result.config.n_layers)):
            if f"quantise.{names[layer][0]}" in store:
                quantiser.pass_layer(layer)
            else:
                store.put("quantise", quantiser.round_layer(layer))
            student.keep(store.tensors("quantise", result, names[layer]))
        run.ops.release()
        store.put("quantise", quantiser.round_ends())
    student.keep(store.tensors("quantise", result, [name for each in names.values() for name in each]))
    return student
