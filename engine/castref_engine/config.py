"""One frozen, validated description of a model, and the tensors that it implies."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

from castref_engine.errors import CastrefError, check_choice, check_integer, check_number
from castref_engine.tensors import AFTER_LAYERS, BEFORE_LAYERS, IN_EACH_LAYER, Kind, Orientation, TensorSpec

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "rs+", "rg+", "raised_gelu")
SPARSE_ACTIVATIONS = ("relu", "rs+", "rg+")  # exactly zero at and below a threshold
GELU_RISE = 0.125  # of raised_gelu over gelu_tanh
DEAD_GATE = -1e4  # a pre-activation at and below which every activation and its slope are exactly zero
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
            object.__setattr__(self, name, _tuple(name, getattr(self, name)))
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
    """A decoder-only transformer. By default it has RMSNorm, rotary grouped-query attention and gated FFNs."""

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
    thinned: bool = False  # activation sparsity: thresholds zero the small entries at five sites of each layer
    first_unthinned: bool = False  # whether position 0, which is attention's sink, passes those thresholds whole
    exact_rows: int | None = None  # with a low-bit head, the k of its top-k rescoring
    gated: bool = True  # whether the FFN has `up`; without it, it is the two-matrix FFN, down A(gate x)
    dense_layers: tuple[int, ...] = ()  # those of a mixture that have a plain FFN
    dense_d_ff: int | None = None  # the width of that FFN
    layer_norm: bool = False  # whether the norms before each block and the head subtract the mean and add a bias
    output_norms: bool = False  # an RMSNorm on each block's output, before it joins the residual stream
    learned_positions: bool = False  # whether each position has a vector, which is added to its token's embedding
    rotary_pairs: int | None = None  # only so many of a head's first pairs turn; None is all
    unrotated_layers: tuple[int, ...] = ()  # those with no RoPE
    window_rope_theta: float | None = None  # if set, layers with a window have this and the next for their RoPE
    window_rope_scaling: RopeScaling | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies each block's output
    attention_scale: float | None = None  # multiplies attention's scores; None is 1 / sqrt(head_dim)
    logit_scale: float = 1.0
    attention_cap: float | None = None  # a soft cap, which turns a score s into cap * tanh(s / cap)
    logit_cap: float | None = None  # likewise, after `logit_scale`
    depth_scale: float | None = None  # a graded model's dial: the factor on every threshold of depth; 0 reads all
    query_growth: QueryGrowth | None = None

    def __post_init__(self) -> None:
        for name, limit in LIMITS.items():
            check_integer(name, getattr(self, name), 1, limit)
        check_number("norm_eps", self.norm_eps, 0, 1)
        check_number("rope_theta", self.rope_theta, 1, 1e30)
        for flag in (field.name for field in fields(self) if field.type is bool):
            check_choice(flag, getattr(self, flag), (True, False))
        for name in ("embedding_scale", "residual_scale", "logit_scale"):
            check_number(name, getattr(self, name), 1e-9, 1e9)
        for name in ("attention_scale", "attention_cap", "logit_cap"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), 1e-9, 1e9)
        for name in ("dense_layers", "unrotated_layers"):
            object.__setattr__(self, name, _tuple(name, getattr(self, name)))
            for layer in getattr(self, name):
                check_integer(f"a layer in {name}", layer, 0, self.n_layers - 1)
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
        if self.graded:
            check_number("depth_scale", self.depth_scale, 0, 1e9)
            if not self.thinned or not self.first_unthinned:
                raise CastrefError("a graded model must have thinned and first_unthinned set")
        if self.n_heads % self.n_kv_heads:
            raise CastrefError(f"{self.n_heads} query heads cannot share {self.n_kv_heads} KV heads evenly")
        self._check_feed_forward()
        self._check_rope()

    def _check_feed_forward(self) -> None:
        if self.experts and (self.gate_rank or self.up_activation or self.d_ff % self.experts.count):
            raise CastrefError("experts must be of equal width, with a standard gate and no second activation")
        if not self.gated and (self.gate_rank or self.up_activation or self.experts):
            raise CastrefError("a two-matrix FFN takes no LoPA gate, second activation or experts")
        if self.dense_layers or self.dense_d_ff is not None:
            check_integer("the width of the dense layers", self.dense_d_ff, 1, LIMITS["d_ff"])
        if self.dense_layers and (not self.experts or len(set(self.dense_layers)) == self.n_layers):
            raise CastrefError("dense_layers needs a mixture with experts in some other layer")

    def _check_rope(self) -> None:
        if self.head_dim % 2:
            raise CastrefError(f"attention's kernels need an even head_dim; got {self.head_dim}")
        if self.rotary_pairs is not None:
            check_integer("the pairs that RoPE turns", self.rotary_pairs, 1, self.head_dim // 2)
        if self.window_rope_theta is not None:
            check_number("the windows' rope_theta", self.window_rope_theta, 1, 1e30)
        if self.window_rope_scaling and self.window_rope_scaling.kind == "longrope":
            raise CastrefError("layers with a window cannot have a LongRoPE of their own")
        scaling, pairs = self.rope_scaling, self.turning_pairs
        if (
            scaling
            and scaling.kind == "longrope"
            and {len(scaling.short_factors), len(scaling.long_factors)} != {pairs}
        ):
            raise CastrefError(f"LongRoPE needs {pairs} short and {pairs} long factors, one for each pair that turns")

    @property
    def graded(self) -> bool:
        return self.depth_scale is not None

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
    def unit_matrices(self) -> int:
        """The matrices whose rows a dead unit skips: ``down``, and ``up`` if there is one."""
        return 2 if self.gated else 1

    @cached_property
    def unit_weights(self) -> int:
        """The weights of one hidden unit: its rows of the gate, of ``up`` and of ``down``."""
        return (self.gate_rank or self.d_model) + self.unit_matrices * self.d_model

    @cached_property
    def unitless_weights(self) -> int:
        """The weights of the layers' matrices that belong to no hidden unit: attention's, routers' and LoPA's V."""
        specs = self.tensors.values()
        return sum(spec.size for spec in specs if spec.layer is not None and spec.is_matrix and not spec.split)

    @cached_property
    def unrouted_units(self) -> int:
        """The hidden units of all layers that are no mixture. Every token computes their gates."""
        return sum(layer.d_ff for layer in self.layers if not layer.experts)

    @property
    def dense_weights(self) -> int:
        """The layers' weights that a token reads if none is skipped. Of a mixture, the experts taken count."""
        return self.unitless_weights + sum(layer.active_units for layer in self.layers) * self.unit_weights

    @property
    def widest_d_ff(self) -> int:
        return max(layer.d_ff for layer in self.layers)

    def experts_per_token(self, gates: float, tokens: int) -> float:
        """The mean number of experts that a layer of the mixture took, if so many tokens computed so many gates."""
        if not self.experts:
            return 1.0
        mixtures = sum(layer.experts is not None for layer in self.layers)
        return (gates / tokens - self.unrouted_units) / (mixtures * self.expert_units)

    @cached_property
    def layers(self) -> tuple["ModelConfig", ...]:
        """For each layer, the config of a model whose every FFN is like that layer's."""
        if not self.dense_layers:
            return (self,) * self.n_layers
        mixture = replace(self, dense_layers=(), dense_d_ff=None)
        dense = replace(mixture, experts=None, d_ff=self.dense_d_ff or 0)
        return tuple(dense if layer in self.dense_layers else mixture for layer in range(self.n_layers))

    @property
    def has_product_site(self) -> bool:
        """Whether site P exists. A two-matrix FFN's product is its activation, which site G has sparsified already."""
        return self.thinned and self.gated

    @property
    def has_up_bias(self) -> bool:
        return self.ffn_bias and self.gated

    @property
    def changes_outputs(self) -> bool:
        """Whether a block's output is normed or scaled before it joins the residual stream."""
        return self.output_norms or self.residual_scale != 1

    @property
    def query_scale(self) -> float:
        return float(self.attention_scale or self.head_dim**-0.5)

    @property
    def growth_fields(self) -> dict[str, Any]:
        """`query_growth` as the attention kernels take it. With a rate of 0 they leave it out."""
        growth = self.query_growth or QueryGrowth(0, 1)
        return {"growth_rate": float(growth.rate), "growth_span": growth.span}

    @property
    def turning_pairs(self) -> int:
        return self.rotary_pairs or self.head_dim // 2

    def rope(self, layer: int) -> Rope | None:
        if layer in self.unrotated_layers:
            return None
        if self.window_rope_theta is not None and self.windows and self.windows[layer]:
            return Rope(self.window_rope_theta, self.window_rope_scaling)
        return Rope(self.rope_theta, self.rope_scaling)

    def is_long(self, length: int) -> bool:
        """Whether a text of that length takes LongRoPE's long factors."""
        scaling = self.rope_scaling
        return scaling is not None and scaling.kind == "longrope" and length > scaling.original_context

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
        return self.layers[layer]._specs(IN_EACH_LAYER, layer)

    def _specs(self, table: Mapping[str, Kind], layer: int | None) -> list[TensorSpec]:
        specs = []
        for part, kind in table.items():
            if kind.when is None or getattr(self, kind.when):
                orientation = Orientation(input_major=kind.by_input)
                if self.thinned and kind.site:
                    orientation = Orientation(True, self.n_experts if kind.sizes[0] == "d_ff" else 1)
                shape = tuple(getattr(self, size) for size in kind.sizes)
                specs.append(TensorSpec(part, layer, shape, kind, orientation))
        return specs

    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of one layer's tensors, by their names in the table. Of a mixture, it is a layer with experts."""
        return {spec.part: spec.shape for spec in self._specs(IN_EACH_LAYER, 0)}

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: spec.shape for name, spec in self.tensors.items()}

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "ModelConfig":
        """The inverse of `to_dict`. A missing or unknown key raises TypeError."""
        nested: dict[str, Any] = {"windows": tuple, "experts": lambda stated: Experts(**stated)}
        nested["query_growth"] = lambda stated: QueryGrowth(**stated)
        nested |= dict.fromkeys(("rope_scaling", "window_rope_scaling"), lambda stated: RopeScaling(**stated))
        built = {key: build(values[key]) for key, build in nested.items() if values.get(key) is not None}
        return cls(**values | built)


def _tuple(name: str, values: Any) -> tuple[Any, ...]:
    if not isinstance(values, list | tuple):
        raise CastrefError(f"{name} must be a list; got {values!r:.80}")
    return tuple(values)
