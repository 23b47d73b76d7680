"""The parts of a `ModelConfig` that have settings of their own. Each checks its values."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from castref_engine.errors import CastrefError, check_choice, check_integer, check_number

MAX_EXPERTS = 1024

# Far above any real model. They bound what a damaged config can make castref allocate.
LIMITS = {
    "vocab_size": 1 << 22,
    "d_model": 1 << 17,
    "d_ff": 1 << 20,
    "n_layers": 1 << 10,
    "n_heads": 1 << 10,
    "n_kv_heads": 1 << 10,
    "head_dim": 1 << 10,
    "max_context": 1 << 24,
}

# How a layer's tokens learn of the earlier ones. A layer with "none" has only an FFN, and follows one that sets the
# output of its own FFN aside: the two FFNs then read the same stream, and their sum is one block's output.
ATTENTIONS = ("attention", "keys_as_values", "shared_kv")
MIXERS = (*ATTENTIONS, "delta_net", "none")
DELTA_EPS = 1e-6  # beside the squared length of a DeltaNet's query or key


@dataclass(frozen=True)
class RopeScaling:
    """How rotary frequencies are stretched beyond the context that the model was first trained on."""

    kind: str  # "linear", "llama3", "yarn" or "longrope"
    factor: float
    original_context: int = 8192
    # A pair that turns fewer times than the first in the original context is slowed by the whole factor, and one
    # that turns more often than the second is left alone. YaRN calls them beta_slow and beta_fast.
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    attention_factor: float = 1.0  # multiplies queries and keys
    truncate: bool = True  # whether YaRN's ramp starts and ends on whole pairs
    # LongRoPE slows each pair by a factor of its own. A text beyond the original context has the second throughout.
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        check_choice("RoPE type", self.kind, ("linear", "llama3", "yarn", "longrope"))
        for name in ("short_factors", "long_factors"):
            object.__setattr__(self, name, as_tuple(name, getattr(self, name)))
            for factor in getattr(self, name):
                check_number("a factor of LongRoPE", factor, 1e-3, 1e9)
        check_number("attention_factor", self.attention_factor, 1e-3, 1e3)
        check_choice("truncate", self.truncate, (True, False))
        check_number("the RoPE factor", self.factor, 1e-3, 1e9)
        check_integer("RoPE's original context", self.original_context, 1, LIMITS["max_context"])
        check_number("low_freq_factor", self.low_freq_factor, 1e-3, 1e9)
        check_number("high_freq_factor", self.high_freq_factor, self.low_freq_factor + 1e-3, 2e9)


class Rope(NamedTuple):
    """How the queries and keys of one kind of layer turn."""

    theta: float
    scaling: RopeScaling | None
    pairs: int  # the first ones of a head, which alone turn


@dataclass(frozen=True)
class QueryGrowth:
    """Sharpens attention in a long text: a query is multiplied by ``1 + rate * log(1 + position // span)``."""

    rate: float
    span: int

    def __post_init__(self) -> None:
        check_number("the rate of the queries' growth", self.rate, 0, 1e3)
        check_integer("the span of the queries' growth", self.span, 1, LIMITS["max_context"])


@dataclass(frozen=True)
class Experts:
    """A mixture of experts. Each is an equal run of the FFN's units, so ``d_ff`` counts those of all of them."""

    count: int
    active: int  # the most that a token takes: any shared ones, and those with the highest scores
    normalise: bool = True  # whether their scores are scaled to add up to one
    scores: str = "softmax"  # or "rs+", under which an expert with a score of zero is not taken
    shared: int = 0  # the last so many are always taken, each weighted by the logistic function of its own logit

    def __post_init__(self) -> None:
        check_integer("the number of experts", self.count, 1, MAX_EXPERTS)
        check_integer("the number of active experts", self.active, 1, self.count)
        check_choice("router scores", self.scores, ("softmax", "rs+"))
        check_choice("normalise", self.normalise, (True, False) if self.scores == "softmax" else (False,))
        check_integer("the number of shared experts", self.shared, 0, self.active - 1)

    @property
    def routed(self) -> int:
        """The experts that a token chooses among."""
        return self.count - self.shared


@dataclass(frozen=True)
class DeltaNet:
    """The sizes of a Gated DeltaNet. Each value head has a (key_dim, value_dim) state in place of a KV cache."""

    key_heads: int  # of queries and of keys; each serves an equal run of the value heads
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of its convolution

    def __post_init__(self) -> None:
        for field in fields(self):
            check_integer(f"the DeltaNet's {field.name}", getattr(self, field.name), 1, 1 << 9)
        if self.value_heads % self.key_heads:
            raise CastrefError(f"{self.value_heads} value heads cannot share {self.key_heads} key heads evenly")

    @property
    def key_size(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_size(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """The queries, the keys and the values, which all pass the convolution."""
        return 2 * self.key_size + self.value_size


@dataclass(frozen=True)
class LayerGroup:
    """Some layers, with the fields of `ModelConfig` in which they differ from the rest. None changes nothing."""

    layers: tuple[int, ...]
    mixer: str | None = None
    n_kv_heads: int | None = None
    head_dim: int | None = None
    rotary_pairs: int | None = None
    d_ff: int | None = None
    sets_aside: bool | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", as_tuple("the layers of a group", self.layers))

    @property
    def changes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "layers" and value is not None}


def as_tuple(name: str, values: Any) -> tuple[Any, ...]:
    if not isinstance(values, list | tuple):
        raise CastrefError(f"{name} must be a list; got {values!r:.80}")
    return tuple(values)
