"""The reference's own interface, and the trainer against it. tests/peers holds it to transformers."""

import numpy as np
import pytest

import castref
import decoder_cases
import tiny
from castref import reference
from castref.train.losses import CrossEntropy
from castref.train.network.hooks import Hook, Site

IDS = decoder_cases.tokens(40)


@pytest.mark.parametrize("name", decoder_cases.CONFIGS)
def test_the_trainer_gives_the_reference_s_logits(name):
    checkpoint = tiny.checkpoint(decoder_cases.CONFIGS[name], threshold=0.5)
    network = tiny.network(checkpoint)
    logits = network.head(network.forward(IDS[None]).residuals[-1])[0]
    # The trainer rounds RoPE's angles to float32, as the decoders do.
    assert logits == pytest.approx(reference.logits(checkpoint, IDS), abs=2e-5)


def test_it_takes_what_load_takes(folder, tmp_path):
    file = castref.convert(folder, tmp_path / "model.safetensors")["out"]
    expected = castref.load(folder, "cpu").logits(IDS)
    for model in (folder, file):
        logits = castref.reference.logits(model, IDS.tolist())
        assert logits.dtype == np.float64
        assert logits == pytest.approx(expected, abs=1e-4)
    assert reference.logits(folder, []).shape == (0, 264)


@pytest.mark.parametrize(
    ("ids", "message"), [([264], "outside"), ([-1], "outside"), ([0.5], "integers"), ([0] * 321, "context")]
)
def test_it_refuses_bad_tokens(folder, ids, message):
    with pytest.raises(castref.CastrefError, match=message):
        reference.logits(folder, ids)


class EveryThird(Hook):
    def __init__(self, site):
        self.sites = (site,)

    def values(self, layer, site, values):
        return values * (np.arange(values.shape[2]) % 3 != 0)


@pytest.mark.parametrize("name", ["grouped", "lopa", "experts"])
@pytest.mark.parametrize("site", Site)
def test_a_hook_s_zeros_reach_the_loss_and_its_gradient(name, site):
    network = tiny.network(tiny.checkpoint(decoder_cases.CONFIGS[name]))
    values = network.parameters.values

    def evaluate(hooks):
        flat = np.zeros_like(values)
        return network.add_gradient(IDS[None, :9], [CrossEntropy()], network.parameters.views(flat), hooks=hooks)[
            0
        ], flat

    hooks = [EveryThird(site)]
    loss, gradient = evaluate(hooks)
    assert abs(loss - evaluate([])[0]) > 1e-4
    step = 1e-7 * np.random.default_rng(0).standard_normal(values.shape)
    values += step
    above = evaluate(hooks)[0]
    values -= 2 * step
    assert above - evaluate(hooks)[0] == pytest.approx(2 * gradient @ step, rel=1e-5)
