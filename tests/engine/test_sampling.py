import numpy as np
import pytest

from castref_engine.errors import CastrefError
from castref_engine.sampling import LogitBias, Sampling

LOGITS = np.log(np.array([0.1, 0.4, 0.05, 0.3, 0.15], np.float32))


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(), [10, 40, 5, 30, 15]),
        (Sampling(0), [0, 1, 0, 0, 0]),
        (Sampling(1e-40), [0, 1, 0, 0, 0]),
        (Sampling(0.5), [100, 1600, 25, 900, 225]),
        (Sampling(top_k=2), [0, 4, 0, 3, 0]),
        (Sampling(top_p=0.71), [0, 40, 0, 30, 15]),
        (Sampling(top_k=3, top_p=0.8), [0, 4, 0, 3, 0]),
        (Sampling(vocabulary=3), [10, 40, 5, 0, 0]),
    ],
)
def test_even_draws_give_the_distribution(sampling, weights):
    chosen = [sampling.choose(LOGITS, draw) for draw in np.arange(1000) / 1000]
    assert np.bincount(chosen, minlength=5) / 1000 == pytest.approx(np.divide(weights, sum(weights)), abs=0.002)


def test_a_nucleus_of_many_tokens():
    logits = -np.arange(10_000, dtype=np.float32) * 1e-6
    assert Sampling(top_p=0.5).choose(logits, 1 - 2**-53) == pytest.approx(4987, abs=1)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_broken_logits_are_an_error(value):
    with pytest.raises(CastrefError, match="NaN or infinity"):
        Sampling(0).choose(np.array([5, value], np.float32), 0.5)


def test_biases_and_penalties_follow_openai_s_formula_and_a_mask_comes_before_top_k():
    prompt, new, allowed = [0, 0], [1, 3, 1], np.array([True, True, False, True, True])
    sampling = Sampling(top_k=3, frequency_penalty=0.5, presence_penalty=0.25, logit_bias=LogitBias({2: 9, 4: -3}))
    weights = np.exp(LOGITS - [0, 2 * 0.5 + 0.25, 0, 0.5 + 0.25, 0]) * [1, 1, 0, 1, 0]
    chosen = [sampling.choose(LOGITS, draw, prompt + new, new, allowed) for draw in (np.arange(2000) + 0.5) / 2000]
    assert np.bincount(chosen, minlength=5) / 2000 == pytest.approx(weights / weights.sum(), abs=1e-3)
