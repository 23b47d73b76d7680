"""Estimates what each weight format would add to a cast's KL, before any calibration."""

from castref.casting.level import Probe
from castref.casting.models import FrozenModel
from castref.casting.presets import Preset
from castref.train.trainer import DeadEndError
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.formats import BF16, INT4, INT5, INT8, WeightFormat

_AFTER_CALIBRATION = 0.42  # the share of plain quantisation's KL that GPTQ leaves, as measured on SmolLM2
_QUANTISED_KL = 0.003  # of the low-bit head and of quantised activations, in any quantised format
_DOUBT = 1.5  # the factor by which the estimate for a format may be too high
_QUANTISING_SHARE = 1 / 3  # of a deep cast's max_kl, that a format may cost if none is given


def formats_of(model: Checkpoint) -> list[WeightFormat]:
    """The formats to try for a cast of that model, the narrowest first."""
    return [INT4, INT5, INT8, BF16 if model.format.quantised else model.format]


def quantising_costs(
    preset: Preset, model: FrozenModel, probe: Probe, start: float, max_kl: float
) -> dict[WeightFormat, float]:
    """The KL that each format would add to ``start``, the narrowest first. A given one must be able to fit."""
    given = preset.format if preset.options.dtype else None
    costs = dict.fromkeys([*formats_of(model.checkpoint), given or INT8], 0.0)
    if given is None or given.quantised:
        plain = probe.kl(FrozenModel(model.run, model.checkpoint.in_format(INT4)).network) - start
        for format in (INT4, INT5, INT8):  # each further bit quarters the squared error
            costs[format] = _QUANTISED_KL + _AFTER_CALIBRATION * max(plain, 0) / 4 ** (format.bits - 4)
    if given and start + costs[given] >= max_kl:
        # It gets the benefit of the doubt, since the held-out text decides in the end.
        low_bit_head = not preset.trains and preset.result(given).config.exact_rows
        if start + (costs[given] - (0 if low_bit_head else _QUANTISED_KL)) / _DOUBT >= max_kl:
            fitting = next(format for format, cost in costs.items() if start + cost < max_kl)
            raise DeadEndError(
                f"{given.name} alone costs a KL of about {start + costs[given]:.3g}, more than the {max_kl} asked for; "
                f"give --dtype {fitting.name}, or a larger --max-kl"
            )
    return costs


def format_within(preset: Preset, teacher: FrozenModel, probe: Probe, max_kl: float) -> tuple[WeightFormat, float]:
    """A deep cast's format, and the KL that it leaves to sparsity."""
    if preset.graded:  # whose dial then takes up whatever training leaves
        return preset.format, (1 - _QUANTISING_SHARE) * max_kl
    costs, share = quantising_costs(preset, teacher, probe, 0.0, max_kl), _QUANTISING_SHARE * max_kl
    format = preset.format if preset.options.dtype else next(each for each, cost in costs.items() if cost <= share)
    return format, max(max_kl - costs[format], share)
