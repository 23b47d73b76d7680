"""Mixtures of experts: their oracle, pretraining and casting."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import castref
import mixture_cases
import tiny
from castref import CastrefError, moe
from castref.train.losses import CrossEntropy, LoadBalance
from castref.train.network import layers
from castref.train.network.routing import TakenUnits
from castref.train.ops.plain import Ops
from castref_engine.checkpoint.sources import open_checkpoint
from castref_engine.cpu.feedforward import CpuFeedForward
from castref_engine.features import Experts

pytestmark = [
    pytest.mark.usefixtures("short_steps"),
    pytest.mark.filterwarnings("ignore::castref_engine.errors.CastrefWarning"),
]


@given(data=st.data())
def test_the_oracle_s_two_forms_the_trainer_and_the_kernel_agree(data):
    case = data.draw(mixture_cases.cases("f32", rounds=False))
    w, experts, d_model = case.weights, case.weights.experts, case.x.shape[1]
    arrays = {name: getattr(w, name).decode().astype(float) for name in ("router", "gate", "up", "down")}
    gate, up, down = (arrays[name].reshape(experts.count, -1, d_model) for name in ("gate", "up", "down"))
    router = moe.Router(arrays["router"], experts.active, experts.normalise, experts.scores)
    layer, threshold = (router, gate, up, down.swapaxes(1, 2)), w.threshold.reshape(experts.count, -1)
    y = moe.sparse_forward(case.x, *layer, threshold=threshold)
    assert y == pytest.approx(moe.dense_forward(case.x, *layer, threshold=threshold), abs=1e-6)
    assert y == pytest.approx(CpuFeedForward([w], 2, 9)(case.x), rel=1e-4, abs=1e-4)
    config, x = tiny.config(d_model=d_model, d_ff=len(w.threshold), experts=experts), case.x.astype(float)
    out, saved = layers.feed_forward(Ops(float), config, arrays | {"ffn_norm": 1}, x, layers.fixed(w.threshold))
    assert out - x == pytest.approx(moe.sparse_forward(saved.normed, *layer, threshold=threshold), abs=1e-9)


class CountingOps(Ops):
    multiply_adds = 0

    def matmul(self, a, b, add_to=None):
        self.multiply_adds += a.size * b.shape[-1]
        return super().matmul(a, b, add_to)


def test_the_trainer_multiplies_only_the_experts_taken():
    def cost(active):
        network = tiny.network(tiny.checkpoint(tiny.config(experts=Experts(5, active))), CountingOps())
        gradient = network.parameters.views(np.zeros_like(network.parameters.values))
        network.add_gradient(np.arange(16).reshape(2, 8), [CrossEntropy()], gradient)
        return network.ops.multiply_adds, network.config

    (fewer, config), (more, _) = cost(2), cost(3)
    assert more - fewer == 14 * config.n_layers * 9 * config.expert_units * config.d_model


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_products_with_the_experts_taken_equal_masked_whole_ones(share):
    random = np.random.default_rng(0)
    x, h, matrix = (random.standard_normal(shape) for shape in ((7, 3), (7, 20), (20, 3)))
    taken = random.random((7, 4)) < share
    taken[2], taken[:, 1] = False, False  # a token with no expert, and an expert with no token
    units, mask, outer = TakenUnits(Ops(float), taken * 0.5), taken.repeat(5, axis=1), np.ones((20, 3))
    units.add_outer(h, x, outer)
    assert units.spread(x, matrix) == pytest.approx(x @ matrix.T * mask)
    assert units.collect(h, matrix, x.copy()) == pytest.approx(x + (h * mask) @ matrix)
    assert outer == pytest.approx(1 + (h * mask).T @ x)


def test_routing_by_hand():
    logits, same = np.log([1.0, 4.0, 4.0, 1.0]), np.eye(4)
    assert moe.Router(same, 3)(logits) == pytest.approx([1 / 9, 4 / 9, 4 / 9, 0])
    assert moe.Router(same, 1, normalise=False)(logits) == pytest.approx([0, 0.4, 0, 0])
    assert moe.Router(same, 4, False, "rs+")(logits) == pytest.approx(0.8 * logits)
    with pytest.raises(ValueError, match=r"4 experts need .* got \(3, 2, 4\)"):
        moe.sparse_forward(logits, moe.Router(same, 1), np.ones((3, 2, 4)), np.ones((3, 2, 4)), np.ones((3, 4, 2)))


def test_even_loads_cost_least():
    even, lopsided = np.eye(4)[None], np.eye(4)[None, [0, 0, 0, 0]]
    costs = [LoadBalance(1.0).on_router(Ops(), 0, 1, 30 * taken, taken)[0] / 4 for taken in (even, lopsided)]
    assert costs == pytest.approx([1, 4])


@pytest.fixture(scope="module")
def mixture(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("mixture") / "mixture.safetensors"
    castref.pretrain(out, data=corpus, size="30k", experts=8, tokens=30_000, context=32, device="cpu", dtype="f32")
    return out


def test_a_pretrained_mixture_learns_and_uses_its_experts(mixture, corpus):
    scored = castref.evaluate(mixture, corpus)
    assert (scored["nll"] < 2.3, scored["experts_per_token"]) == (True, 2)
    report = castref.inspect(mixture, text=corpus)
    assert max(layer["never_fire"] for layer in report["layers"]) <= report["config"]["d_ff"] / 4
    assert report["sparsity"] == pytest.approx(0)


@pytest.mark.parametrize("options", [{}, {"tokens": 0}, {"dtype": "int4"}])
def test_the_experts_are_cast_to_the_sparsity_among_those_taken(cast, mixture, options):
    made = cast(model=mixture, sparsity=0.8, **{"tokens": 4096} | options)
    assert (made["sparsity"], made["experts_per_token"]) == (pytest.approx(0.8, abs=0.02), 2)
    assert open_checkpoint(made["out"]).read("layers.0.router").format.name == "f32"


def test_the_penalty_and_fewer_experts(cast, mixture):
    weak, strong = (cast(model=mixture, recipe="paper", l1=l1, lr=1e-2, active_experts=1) for l1 in (1e-6, 30.0))
    assert (strong["sparsity"] > weak["sparsity"] + 0.1, strong["experts_per_token"]) == (True, 1)


def test_a_cast_router_takes_fewer_experts_and_resumes(cast, mixture, stop_at, tmp_path):
    options = {"model": mixture, "recipe": "dense", "lr": 3e-3, "tokens": 25_600}
    many = cast("many.safetensors", router_sparsity=0.0, **options)["experts_per_token"]
    assert cast("whole.safetensors", router_sparsity=0.9, **options)["experts_per_token"] < many - 0.3
    with pytest.warns(castref.CastrefWarning, match="of the experts are idle"):
        cast("short.safetensors", model=mixture, router_sparsity=0.99)
    stop_at(9, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        cast(router_sparsity=0.9, **options)
    cast(router_sparsity=0.9, resume=True, **options)
    assert (tmp_path / "cast.safetensors").read_bytes() == (tmp_path / "whole.safetensors").read_bytes()


def test_what_a_mixture_cannot_do_is_refused(cast, mixture, corpus, tmp_path):
    for call, message in (
        (lambda: cast(router_sparsity=0.5), "has no experts"),
        (lambda: cast(model=mixture, gate="lopa"), "with a standard gate"),
        (lambda: cast(model=mixture, active_experts=9), "from 1 to 8"),
        (lambda: castref.evaluate(mixture, corpus, teal=0.5), "do not support a mixture"),
    ):
        with pytest.raises(CastrefError, match=message):
            call()
    assert not list(tmp_path.iterdir())


def test_bench_counts_only_the_experts_taken(run):
    sizes = ("--d-model", 128, "--d-ff", 512, "--working-set", 10**7, "--seconds", 0)
    result = run("bench", "ffn", *sizes, "--experts", 8, "--json")
    assert (result["sparsity"], result["byte_limit"]) == pytest.approx((0.9, 2.5), rel=0.04)
