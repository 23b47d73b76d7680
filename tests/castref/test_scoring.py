"""`score_sequences`, held to the same metrics worked out from the reference in float64."""

import numpy as np
import pytest

import tiny
from castref import CastrefError, reference
from castref.data.scoring import logits_of, score_sequences, standard_error
from castref.model import Model

CAST = tiny.checkpoint(tiny.config(), threshold=3.0)
ORIGINAL = tiny.checkpoint(tiny.config())
SEQUENCES = [np.random.default_rng(length).integers(67, size=length) for length in (150, 2, 37, 90)]


@pytest.fixture(scope="module")
def decoder():
    return Model(CAST, "cpu").decoder


def log_probabilities(checkpoint, sequence):
    logits = reference.logits(checkpoint, sequence[:-1])
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def metrics(sequence):
    cast, original = log_probabilities(CAST, sequence), log_probabilities(ORIGINAL, sequence)
    targets = np.arange(len(cast)), sequence[1:]
    return {
        "nll": -cast[targets],
        "nll_against": -original[targets],
        "nll_rise": original[targets] - cast[targets],
        "kl": np.sum(np.exp(original) * (original - cast), axis=1),
        "top1": cast.argmax(axis=1) == original.argmax(axis=1),
    }


@pytest.mark.parametrize("height", [None, 1, 7, 1000])
def test_the_metrics_are_the_reference_s_whatever_the_pieces(decoder, height, monkeypatch):
    monkeypatch.setattr("castref.data.scoring._BLOCK", 5 * 67)

    def pieces(tokens):
        logits = reference.logits(ORIGINAL, tokens).astype(np.float32)
        logits.flags.writeable = False
        return np.split(logits, range(height, len(logits), height))

    result = score_sequences(
        decoder, SEQUENCES, against=pieces if height else logits_of(Model(ORIGINAL, "cpu").decoder)
    )
    expected = [metrics(sequence) for sequence in SEQUENCES]
    for name in expected[0]:
        values = [sequence[name] for sequence in expected]
        sums, lengths = np.array([part.sum() for part in values]), np.array([len(part) for part in values])
        assert result[name] == pytest.approx(np.concatenate(values).mean(), abs=1e-5)
        assert result[f"{name}_se"] == pytest.approx(standard_error(sums, lengths), abs=1e-5)
    assert result["kl"] > 0.01
    assert score_sequences(decoder, SEQUENCES).items() < result.items()


def test_density_follows_from_the_dead_gates(decoder):
    result, attention, matrix = score_sequences(decoder, SEQUENCES), 26 * (100 + 60), 26 * 45
    assert result["read"] == pytest.approx(1 - 2 * matrix * result["sparsity"] / (attention + 3 * matrix))


def test_a_model_loses_nothing_against_itself_and_one_sequence_has_no_standard_error(decoder):
    result = score_sequences(decoder, SEQUENCES[:1], against=logits_of(decoder))
    assert (result["kl"], result["top1"], result["nll_rise"], result["kl_se"]) == (0, 1, 0, None)


def test_the_standard_error_is_the_spread_of_the_mean_though_a_sequence_s_tokens_are_alike():
    random, lengths = np.random.default_rng(0), np.array([100] * 15 + [20])
    runs = lengths * random.normal(3, 1, (2000, 16)) + np.sqrt(lengths) * random.normal(0, 1, (2000, 16))
    reported = np.sqrt(np.mean([standard_error(sums, lengths) ** 2 for sums in runs]))
    assert reported == pytest.approx(np.std(runs.sum(axis=1) / lengths.sum()), rel=0.05)
    assert standard_error(np.array([2.0, 6.0]), np.array([2, 2])) == pytest.approx(1)


@pytest.mark.parametrize(
    ("logits", "cause"),
    [(np.zeros(shape), "one row") for shape in ((35, 67), (37, 67), (36, 1))] + [(np.full((36, 67), np.nan), "NaN")],
)
def test_an_original_s_wrong_logits_are_refused(decoder, logits, cause):
    with pytest.raises(CastrefError, match=cause):
        score_sequences(decoder, SEQUENCES[2:3], against=lambda tokens: [logits])
