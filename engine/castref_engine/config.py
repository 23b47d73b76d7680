"""One frozen, validated description of a model, and the tensors that it implies."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any

from castref_engine.errors import CastrefError, check_choice, check_integer, check_number
from castref_engine.features import (
    ATTENTIONS,
    LIMITS,
    MIXERS,
    DeltaNet,
    Experts,
    LayerGroup,
    QueryGrowth,
    Rope,
    RopeScaling,
    as_tuple,
)
from castref_engine.tensors import AFTER_LAYERS, BEFORE_LAYERS, IN_EACH_LAYER, Kind, Orientation, TensorSpec

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "rs+", "rg+", "raised_gelu")
SPARSE_ACTIVATIONS = ("relu", "rs+", "rg+")  # exactly zero at and below a threshold
GELU_RISE = 0.125  # of raised_gelu over gelu_tanh
DEAD_GATE = -1e4  # a pre-activation at and below which every activation and its slope are exactly zero
LOPA_EPS = 1e-6


def activation_codes(activation: str, up_activation: str | None) -> tuple[int, int]:
    """Both activations as kernels take them: places in `ACTIVATIONS`, and -1 for the identity."""
    return ACTIVATIONS.index(activation), -1 if up_activation is None else ACTIVATIONS.index(up_activation)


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
    mixer: str = "attention"  # one of `MIXERS`
    delta_net: DeltaNet | None = None  # for the layers with that mixer
    attention_gate: bool = False  # whether further rows of `qkv` scale attention's output, by their logistic function
    value_norm: bool = False  # an RMSNorm with no gain on each value head
    layer_embedding_dim: int | None = None  # if set, each layer ends with a block that reads an embedding of its own
    layer_scales: bool = False  # whether the residual stream is multiplied by a number after each layer
    scaled_router: bool = False  # whether a router has an RMSNorm of its own, and a factor on each expert's weight
    sets_aside: bool = False  # whether the FFN's normed output waits for that of the next layer; see `MIXERS`
    layer_groups: tuple[LayerGroup, ...] = ()  # in their order, where they overlap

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
            object.__setattr__(self, name, as_tuple(name, getattr(self, name)))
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
        self._check_mixer()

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

    def _check_mixer(self) -> None:
        check_choice("mixer", self.mixer, MIXERS)
        if self.is_delta and not self.delta_net:
            raise CastrefError("a layer with the mixer delta_net needs the sizes of a DeltaNet")
        if self.layer_embedding_dim is not None:
            check_integer("layer_embedding_dim", self.layer_embedding_dim, 1, 1 << 12)
        if not self.output_norms and (
            self.sets_aside or self.joins_aside or self.layer_embedding_dim or self.layer_scales
        ):
            raise CastrefError("two FFNs side by side, and embeddings or scales for each layer, need output_norms")
        if self.scaled_router and self.layer_norm:
            raise CastrefError("a scaled router needs RMSNorms")
        for layer in (layer for group in self.layer_groups for layer in group.layers):
            check_integer("a layer of a group", layer, 0, self.n_layers - 1)

    def check_layers(self) -> None:
        """Check each of `layers`, and that they fit together. The config of one layer need not pass this."""
        aside = [False, *(layer.sets_aside for layer in self.layers)]
        if aside != [*(layer.joins_aside for layer in self.layers), False] or (True, True) in pairwise(aside):
            raise CastrefError("layers that set their FFN's output aside and layers with no mixer must come in pairs")
        for layer, own in enumerate(self.layers):
            if own.mixer == "shared_kv":
                self.kv_source(layer)

    def kv_source(self, layer: int) -> int:
        """The layer whose keys and values this one attends to: itself, or the latest with some and like heads."""

        def heads(index: int) -> tuple[Any, ...]:
            return self.window(index), self.rope(index), self.layers[index].n_kv_heads, self.layers[index].head_dim

        for source in range(layer, -1, -1):
            if self.layers[source].has_kv and heads(source) == heads(layer):
                return source
        raise CastrefError(f"layer {layer} shares a KV cache, but no earlier layer of its kind has one")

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
        """The entries of the mixer's output: as many as all query heads have, or a DeltaNet's value heads."""
        return self.delta_net.value_size if self.is_delta and self.delta_net else self.n_heads * self.head_dim

    @property
    def qkv_size(self) -> int:
        return self.qkv_rows[-1].stop

    @cached_property
    def qkv_rows(self) -> tuple[slice, ...]:
        """The rows of ``qkv`` that give the queries, the keys, the values and the output's gates. Some may be empty."""
        if self.is_delta and (delta := self.delta_net):
            sizes = [delta.key_size, delta.key_size, delta.value_size, delta.value_size]
        else:
            q, kv = self.query_size * self.attends, self.n_kv_heads * self.head_dim
            sizes = [q, kv * self.has_kv, kv * (self.mixer == "attention"), q * self.attention_gate]
        return tuple(slice(*ends) for ends in pairwise([0, *accumulate(sizes)]))

    @property
    def value_rows(self) -> slice:
        """The rows of ``qkv`` that the values come from. Those of the keys give them before their norm and RoPE."""
        return self.qkv_rows[1 if self.mixer == "keys_as_values" else 2]

    @property
    def attends(self) -> bool:
        return self.mixer in ATTENTIONS

    @property
    def has_kv(self) -> bool:
        """Whether the layer writes keys and values to the cache."""
        return self.attends and self.mixer != "shared_kv"

    @property
    def is_delta(self) -> bool:
        return self.mixer == "delta_net"

    @property
    def has_mixer(self) -> bool:
        return self.mixer != "none"

    @property
    def joins_aside(self) -> bool:
        """Whether the FFN's output is normed, and added to what the layer before has set aside."""
        return not self.has_mixer

    @property
    def ends_layer(self) -> bool:
        return not self.sets_aside

    @cached_property
    def embedded_layers(self) -> tuple[int, ...]:
        """The layers that have an embedding of their own, in the order in which ``layer_embedding`` holds them."""
        return tuple(index for index, own in enumerate(self.layers) if own.layer_embedding_dim and own.ends_layer)

    @property
    def layer_embedding_size(self) -> int:
        return len(self.embedded_layers) * (self.layer_embedding_dim or 0)

    @property
    def delta_gate_size(self) -> int:
        return 2 * self.delta_net.value_heads if self.delta_net else 0

    @property
    def convolution_size(self) -> int:
        return self.delta_net.taps * self.delta_net.channels if self.delta_net else 0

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
        """For each layer, the config of a model whose every layer is like that one."""
        if not self.dense_layers and not self.layer_groups:
            return (self,) * self.n_layers
        changes: list[dict[str, Any]] = [{} for _ in range(self.n_layers)]
        for layer in self.dense_layers:
            changes[layer] = {"experts": None, "d_ff": self.dense_d_ff}
        for group in self.layer_groups:
            for layer in group.layers:
                changes[layer] |= group.changes
        usual, keys = replace(self, dense_layers=(), dense_d_ff=None, layer_groups=()), [*map(repr, changes)]
        distinct = {key: replace(usual, **own) for key, own in dict(zip(keys, changes, strict=True)).items()}
        return tuple(distinct[key] for key in keys)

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
        pairs = self.layers[layer].turning_pairs
        if layer in self.unrotated_layers:
            return None
        if self.window_rope_theta is not None and self.windows and self.windows[layer]:
            return Rope(self.window_rope_theta, self.window_rope_scaling, pairs)
        return Rope(self.rope_theta, self.rope_scaling, pairs)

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
            if all(getattr(self, condition) for condition in kind.when.split()):
                orientation = Orientation(input_major=kind.by_input)
                if self.thinned and kind.site:
                    orientation = Orientation(True, self.n_experts if kind.sizes[0] == "d_ff" else 1)
                shape = tuple(size if isinstance(size, int) else attrgetter(size)(self) for size in kind.sizes)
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
        return cls(**with_nested(values))


_NESTED: dict[str, Any] = {"experts": Experts, "query_growth": QueryGrowth, "delta_net": DeltaNet}
_NESTED |= dict.fromkeys(("rope_scaling", "window_rope_scaling"), RopeScaling)


def with_nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """Fields of `ModelConfig` from their JSON form. A missing or unknown key of a nested one raises TypeError."""
    built = {key: kind(**values[key]) for key, kind in _NESTED.items() if values.get(key) is not None}
    if values.get("windows") is not None:
        built["windows"] = tuple(values["windows"])
    if "layer_groups" in values:
        built["layer_groups"] = tuple(LayerGroup(**group) for group in values["layer_groups"])
    return {**values, **built}
