"""One frozen, validated description of a model, and the tensors that it implies."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from castref_engine.errors import CastrefError, check_choice, check_integer, check_number
from castref_engine.tensors import AFTER_LAYERS, BEFORE_LAYERS, IN_EACH_LAYER, Kind, TensorSpec

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "rs+")
SPARSE_ACTIVATIONS = ("relu", "rs+")  # exactly zero at and below a threshold
LOPA_EPS = 1e-6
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


def activation_codes(activation: str, up_activation: str | None) -> tuple[int, int]:
    """Both activations as kernels take them: places in `ACTIVATIONS`, and -1 for the identity."""
    return ACTIVATIONS.index(activation), -1 if up_activation is None else ACTIVATIONS.index(up_activation)


@dataclass(frozen=True)
class RopeScaling:
    """How rotary frequencies are stretched beyond the context that the model was first trained on."""

    kind: str  # "linear", "llama3" or "yarn"
    factor: float
    original_context: int = 8192
    # A pair that turns fewer times than the first in the original context is slowed by the whole factor, and one
    # that turns more often than the second is left alone. YaRN calls them beta_slow and beta_fast.
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    attention_factor: float = 1.0  # multiplies queries and keys
    truncate: bool = True  # whether YaRN's ramp starts and ends on whole pairs

    def __post_init__(self) -> None:
        check_choice("RoPE type", self.kind, ("linear", "llama3", "yarn"))
        check_number("attention_factor", self.attention_factor, 1e-3, 1e3)
        check_choice("truncate", self.truncate, (True, False))
        check_number("the RoPE factor", self.factor, 1e-3, 1e9)
        check_integer("RoPE's original context", self.original_context, 1, LIMITS["max_context"])
        check_number("low_freq_factor", self.low_freq_factor, 1e-3, 1e9)
        check_number("high_freq_factor", self.high_freq_factor, self.low_freq_factor + 1e-3, 2e9)


@dataclass(frozen=True)
class Experts:
    """A mixture of experts. Each is an equal run of the FFN's units, so ``d_ff`` counts those of all of them."""

    count: int
    active: int  # the most that a token takes: those with the highest scores
    normalise: bool = True  # whether their scores are scaled to add up to one
    scores: str = "softmax"  # or "rs+", under which an expert with a score of zero is not taken

    def __post_init__(self) -> None:
        check_integer("the number of experts", self.count, 1, MAX_EXPERTS)
        check_integer("the number of active experts", self.active, 1, self.count)
        check_choice("router scores", self.scores, ("softmax", "rs+"))
        check_choice("normalise", self.normalise, (True, False) if self.scores == "softmax" else (False,))


@dataclass(frozen=True)
class ModelConfig:
    """A decoder-only transformer with RMSNorm, rotary grouped-query attention and gated FFNs."""

    vocab_size: int
    d_model: int
    d_ff: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    max_context: int
    norm_eps: float = 1e-5
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    tied_embeddings: bool = True
    activation: str = "silu"
    up_activation: str | None = None
    gate_rank: int | None = None  # r of a LoPA gate; None is the standard gate
    qkv_bias: bool = False
    attention_out_bias: bool = False
    qk_norm: bool = False  # an RMSNorm on each query and key head, before its rotation
    windows: tuple[int | None, ...] | None = None  # for each layer, the latest positions that it sees; None is all
    experts: Experts | None = None
    ffn_bias: bool = False
    thinned: bool = False  # whether thresholds zero the small entries at five sites of each layer
    first_unthinned: bool = False  # whether position 0, which is attention's sink, passes those thresholds whole
    exact_rows: int | None = None  # with a head in two passes, the rows that the second scores

    def __post_init__(self) -> None:
        for name, limit in LIMITS.items():
            check_integer(name, getattr(self, name), 1, limit)
        check_number("norm_eps", self.norm_eps, 0, 1)
        check_number("rope_theta", self.rope_theta, 1, 1e30)
        for name in (
            "tied_embeddings",
            "qkv_bias",
            "attention_out_bias",
            "qk_norm",
            "ffn_bias",
            "thinned",
            "first_unthinned",
        ):
            check_choice(name, getattr(self, name), (True, False))
        if self.windows is not None and len(self.windows) != self.n_layers:
            raise CastrefError(f"{self.n_layers} layers need as many windows; got {len(self.windows)}")
        for window in self.windows or ():
            check_integer("sliding_window", 1 if window is None else window, 1)
        check_choice("activation", self.activation, ACTIVATIONS)
        check_choice("up_activation", self.up_activation, (None, *ACTIVATIONS))
        if self.gate_rank is not None:
            check_integer("gate_rank", self.gate_rank, 1, LIMITS["d_model"])
        if self.exact_rows is not None:
            check_integer("exact_rows", self.exact_rows, 1, self.vocab_size)
        if self.n_heads % self.n_kv_heads:
            raise CastrefError(f"{self.n_heads} query heads cannot share {self.n_kv_heads} KV heads evenly")
        if self.experts and (self.gate_rank or self.up_activation or self.d_ff % self.experts.count):
            raise CastrefError("experts must be of equal width, with a standard gate and no second activation")
        if self.head_dim % 2:
            raise CastrefError(f"rotary embeddings need an even head_dim; got {self.head_dim}")

    @property
    def head_name(self) -> str:
        """The tensor that maps the last hidden state to logits."""
        return "embedding" if self.tied_embeddings else "head"

    @property
    def separate_head(self) -> bool:
        return not self.tied_embeddings

    @property
    def standard_gate(self) -> bool:
        return self.gate_rank is None

    @property
    def n_experts(self) -> int:
        """The number of experts in a layer. An FFN that is no mixture counts as one."""
        return self.experts.count if self.experts else 1

    @property
    def expert_units(self) -> int:
        """The hidden units of one expert, or of the whole FFN if it is no mixture."""
        return self.d_ff // self.n_experts

    @property
    def active_units(self) -> int:
        """The hidden units of the experts that a token takes, or of the whole FFN if it is no mixture."""
        return self.expert_units * (self.experts.active if self.experts else 1)

    @property
    def query_size(self) -> int:
        """The entries of all query heads together, and so of attention's output."""
        return self.n_heads * self.head_dim

    @property
    def qkv_size(self) -> int:
        return (self.n_heads + 2 * self.n_kv_heads) * self.head_dim

    @property
    def qkv_rows(self) -> tuple[slice, slice, slice]:
        """The rows of ``qkv`` that give the queries, the keys and the values."""
        q, kv = self.query_size, self.n_kv_heads * self.head_dim
        return slice(0, q), slice(q, q + kv), slice(q + kv, q + 2 * kv)

    @property
    def unit_weights(self) -> int:
        """The weights of one hidden unit: its rows of the gate, of ``up`` and of ``down``."""
        return (self.gate_rank or self.d_model) + 2 * self.d_model

    @property
    def unitless_weights(self) -> int:
        """The weights of one layer's matrices that belong to no hidden unit: attention's, a router's and LoPA's V."""
        return sum(spec.size for spec in self.layer_tensors(0) if spec.is_matrix and not spec.split)

    @property
    def dense_weights(self) -> int:
        """The layers' weights that a token reads if no zero spares any. Of a mixture, the experts taken count."""
        return self.n_layers * (self.unitless_weights + self.active_units * self.unit_weights)

    @property
    def rope_gain(self) -> float:
        return float(self.rope_scaling.attention_factor) if self.rope_scaling else 1.0

    def window(self, layer: int) -> int:
        """The positions that a token attends to in that layer, its own among them."""
        return min((self.windows and self.windows[layer]) or LIMITS["max_context"], LIMITS["max_context"])

    @cached_property
    def tensors(self) -> Mapping[str, TensorSpec]:
        """Every tensor of the model by name, in the order of the table."""
        specs = self._specs(BEFORE_LAYERS, None)
        for layer in range(self.n_layers):
            specs += self.layer_tensors(layer)
        return {spec.name: spec for spec in specs + self._specs(AFTER_LAYERS, None)}

    def layer_tensors(self, layer: int) -> list[TensorSpec]:
        return self._specs(IN_EACH_LAYER, layer)

    def _specs(self, table: Mapping[str, Kind], layer: int | None) -> list[TensorSpec]:
        specs = []
        for part, kind in table.items():
            if kind.when is None or getattr(self, kind.when):
                spec = TensorSpec(part, layer, tuple(getattr(self, size) for size in kind.sizes), kind)
                if self.thinned and kind.thinned_by:
                    spec = spec._replace(transposed_runs=self.n_experts if spec.split else 1)
                specs.append(spec)
        return specs

    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of one layer's tensors, by their names in the table."""
        return {spec.part: spec.shape for spec in self.layer_tensors(0)}

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: spec.shape for name, spec in self.tensors.items()}

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "ModelConfig":
        """The inverse of `to_dict`. A missing or unknown key raises TypeError."""
        nested: dict[str, Any] = {"rope_scaling": lambda fields: RopeScaling(**fields), "windows": tuple}
        nested["experts"] = lambda fields: Experts(**fields)
        built = {key: build(values[key]) for key, build in nested.items() if values.get(key) is not None}
        return cls(**values | built)
