"""How a Hugging Face family names and lays out its tensors, and how they become ours."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.formats import as_float32, to_bf16
from castref_engine.checkpoint.graded import GradedStorage, GradedWeights
from castref_engine.checkpoint.tensorfile import Layout
from castref_engine.config import ModelConfig
from castref_engine.errors import CastrefError
from castref_engine.tensors import Role, TensorSpec

EMBEDDING, POSITIONS, HEAD = "model.embed_tokens.weight", "model.positions", "lm_head.weight"

Names = Mapping[str, tuple[str, ...]]


def _projections(kind: str) -> tuple[str, ...]:
    return tuple(f"self_attn.{name}_proj.{kind}" for name in "qkv")


# Our name, and Llama's, whose rows are joined in this order. A layer's are below model.layers.N.
_USUAL: Names = {
    "embedding": (EMBEDDING,),
    "positions": (POSITIONS,),
    "final_norm": ("model.norm.weight",),
    "final_norm_bias": ("model.norm.bias",),
    "head": (HEAD,),
    "attention_norm": ("input_layernorm.weight",),
    "attention_norm_bias": ("input_layernorm.bias",),
    "qkv": _projections("weight"),
    "qkv_bias": _projections("bias"),
    "query_norm": ("self_attn.q_norm.weight",),
    "key_norm": ("self_attn.k_norm.weight",),
    "attention_out": ("self_attn.o_proj.weight",),
    "attention_out_bias": ("self_attn.o_proj.bias",),
    "ffn_norm": ("post_attention_layernorm.weight",),
    "ffn_norm_bias": ("post_attention_layernorm.bias",),
    "threshold": (),
    **{part: (f"mlp.{part}_proj.weight",) for part in ("gate", "up", "down")},
    **{f"{part}_bias": (f"mlp.{part}_proj.bias",) for part in ("gate", "up", "down")},
}


@dataclass(frozen=True)
class TensorNames:
    own: Names = field(default_factory=dict)  # those that differ from Llama's
    in_mixtures: Names = field(default_factory=dict)  # and again in a layer with experts; {} is the expert's number
    where: Mapping[str, Names] = field(default_factory=dict)  # and in a layer whose config has that attribute set
    respellings: tuple[tuple[str, str], ...] = ()  # patterns that take a stored name to the one that is listed
    unused: str | None = None  # a pattern for stored tensors that text does not need
    by_input: str | None = None  # a pattern for matrices that are stored with a row for each input
    gain_offset: float = 0.0  # added to every norm's weight, but a DeltaNet's
    fused_gate_up: bool = False  # whether one matrix has the gate's rows and then those of `up`
    turns_first_entries: bool = False  # whether a partial RoPE pairs entry i with i + pairs, and not i + head_dim / 2
    native: bool = False  # whether layers are counted, and tensors laid out, as in a cast file

    def usual_name(self, name: str) -> str:
        """A stored tensor's name as `of` gives it. A model without its head is saved without "model."."""
        for pattern, replacement in self.respellings:
            name = re.sub(pattern, replacement, name)
        return f"model.{name}" if name.startswith(("embed_tokens", "layers.", "norm.", "per_layer_")) else name

    def is_unused(self, name: str) -> bool:
        """Older versions of transformers stored RoPE's frequencies, which follow from the config."""
        return name.endswith("rotary_emb.inv_freq") or bool(self.unused and re.search(self.unused, name))

    def prefix(self, config: ModelConfig, layer: int | None) -> str:
        """Of the names in a layer. Two of ours whose FFNs are side by side are one of theirs."""
        if layer is None:
            return ""
        return f"model.layers.{layer if self.native else sum(own.ends_layer for own in config.layers[:layer])}."

    def of(self, config: ModelConfig, spec: TensorSpec, shared_units: int = 0) -> dict[str, tuple[int, ...]]:
        """The names and shapes of the tensors that make up ours, in order. Theirs have a row for each output.

        ``shared_units`` is the width of their shared expert, if they have one.
        """
        layer = config if spec.layer is None else config.layers[spec.layer]
        tables = [table for attribute, table in self.where.items() if getattr(layer, attribute)]
        tables += [self.in_mixtures if layer.experts else {}, self.own, _USUAL]
        names = next(table[spec.part] for table in tables if spec.part in table)
        prefix = self.prefix(config, spec.layer)
        if spec.part == "delta_convolution" and layer.delta_net and not self.native:
            return {prefix + names[0]: (layer.delta_net.channels, 1, layer.delta_net.taps)}
        heights = self._heights(layer, spec, names, shared_units)
        shapes = {prefix + name: (height, *spec.shape[1:]) for name, height in heights.items() if height}
        return {name: shape[::-1] if spec.kind.by_input else shape for name, shape in shapes.items()}

    def _heights(
        self, layer: ModelConfig, spec: TensorSpec, names: tuple[str, ...], shared_units: int
    ) -> dict[str, int]:
        if layer.experts and names and "{}" in names[0]:
            routed = dict.fromkeys(map(names[0].format, range(layer.experts.routed)), layer.expert_units)
            return routed | dict.fromkeys(names[1:], shared_units)
        q, k, v, gates = (rows.stop - rows.start for rows in layer.qkv_rows)
        if spec.kind.sizes[0] == "qkv_size" and len(names) > 1:
            heights = {2: [q + k + v, gates], 3: [q + gates, k, v], 4: [q, k, v, gates]}[len(names)]
        elif spec.part == "router" and layer.experts and len(names) == 2:
            heights = [layer.experts.routed, min(layer.experts.shared, 1)]
        elif self._is_half(spec):
            heights = [2 * spec.shape[0]]
        else:
            heights = [spec.shape[0] // len(names) for _ in names]
        return dict(zip(names, heights, strict=True))

    def as_ours(self, config: ModelConfig, spec: TensorSpec, joined: np.ndarray) -> np.ndarray:
        """Our tensor, from the joined rows of those that `of` lists."""
        layer = config if spec.layer is None else config.layers[spec.layer]
        if self.native:
            return joined
        if self._is_half(spec):
            return np.split(joined, 2)[0 if spec.role is Role.GATE else 1].copy()
        if spec.part == "delta_convolution":
            return joined[:, 0].T.ravel()
        if spec.part == "router_norm":
            return joined * np.float32(config.d_model**-0.5)
        if missing := spec.shape[0] - len(joined):  # the shared experts have one gate, and zeros fill the last
            return np.pad(joined, ((0, missing), (0, 0)), "edge" if spec.part == "router" else "constant")
        if self.turns_first_entries and layer.attends and spec.kind.sizes[0] in ("qkv_size", "head_dim"):
            joined = joined[_head_order(layer) if spec.role is Role.GAIN else _qkv_order(layer)]
        if self.gain_offset and spec.role is Role.GAIN and spec.part != "delta_norm":
            return joined + np.float32(self.gain_offset)
        return joined

    def _is_half(self, spec: TensorSpec) -> bool:
        return self.fused_gate_up and spec.role in (Role.GATE, Role.UP)


def _head_order(layer: ModelConfig) -> np.ndarray:
    """Puts a head's entries in our pairs. Queries and keys move alike, so no score changes."""
    pairs, still = layer.turning_pairs, layer.head_dim // 2 - layer.turning_pairs
    first, second, third, fourth = np.split(np.arange(layer.head_dim), np.cumsum([pairs, pairs, still]))
    return np.concatenate([first, third, second, fourth])


def _qkv_order(layer: ModelConfig) -> np.ndarray:
    """The same for the rows of ``qkv``. Where there are gates, theirs follow each query head."""
    rows = np.arange(layer.qkv_size).reshape(-1, layer.head_dim)
    if layer.attention_gate:
        by_head, others = np.split(rows, [2 * layer.n_heads])
        rows = np.concatenate([by_head[::2], others, by_head[1::2]])
    turned = layer.n_heads + layer.n_kv_heads
    rows[:turned] = rows[:turned, _head_order(layer)]
    return rows.ravel()


def _experts(block: str, *names: str) -> Names:
    matrices = zip(("gate", "up", "down"), names, strict=True)
    return {"router": (f"{block}.gate.weight",)} | {
        ours: (f"{block}.experts.{{}}.{theirs}.weight",) for ours, theirs in matrices
    }


# Of a multimodal checkpoint.
_LANGUAGE_MODEL, _VISION = (r"^(model\.)?language_model\.", ""), r"^(model\.)?(vision_tower|multi_modal_projector)\."

LLAMA = TensorNames()
MISTRAL = TensorNames(respellings=(_LANGUAGE_MODEL,), unused=_VISION)
MIXTRAL = TensorNames(
    in_mixtures=_experts("block_sparse_moe", "w1", "w3", "w2"),
    respellings=((r"\.mlp\.", ".block_sparse_moe."),),  # transformers 5 calls every family's FFN "mlp"
)
QWEN_MIXTURE = TensorNames(in_mixtures=_experts("mlp", "gate_proj", "up_proj", "down_proj"))
_SHARED_EXPERT = {"router": "mlp.shared_expert_gate.weight"}
_SHARED_EXPERT |= {part: f"mlp.shared_expert.{part}_proj.weight" for part in ("gate", "up", "down")}
QWEN2_MIXTURE = TensorNames(
    in_mixtures={part: (*names, _SHARED_EXPERT[part]) for part, names in QWEN_MIXTURE.in_mixtures.items()}
)
_DELTA_NET = {
    "qkv": ("linear_attn.in_proj_qkv.weight", "linear_attn.in_proj_z.weight"),
    "delta_gates": ("linear_attn.in_proj_b.weight", "linear_attn.in_proj_a.weight"),
    "delta_convolution": ("linear_attn.conv1d.weight",),
    "delta_log_rate": ("linear_attn.A_log",),
    "delta_time_bias": ("linear_attn.dt_bias",),
    "delta_norm": ("linear_attn.norm.weight",),
    "attention_out": ("linear_attn.out_proj.weight",),
}
QWEN3_5 = TensorNames(
    in_mixtures=QWEN2_MIXTURE.in_mixtures,
    where={"is_delta": {**_DELTA_NET, "qkv_bias": (), "attention_out_bias": ()}},
    respellings=((r"^(model\.)?(language_model\.)+", ""),),
    unused=r"^(model\.)?(language_model\.)*(visual|mtp)\.",  # the second drafts tokens
    gain_offset=1.0,
    turns_first_entries=True,
)
GEMMA = TensorNames(
    {
        "attention_output_norm": ("post_attention_layernorm.weight",),
        "ffn_norm": ("pre_feedforward_layernorm.weight",),
        "ffn_output_norm": ("post_feedforward_layernorm.weight",),
    },
    respellings=(_LANGUAGE_MODEL,),
    unused=_VISION,
    gain_offset=1.0,
)
LAYER_EMBEDDING = "model.embed_tokens_per_layer.weight"
_LAYER_EMBEDDINGS = {
    "layer_embedding": (LAYER_EMBEDDING,),
    "layer_projection": ("model.per_layer_model_projection.weight",),
    "layer_projection_norm": ("model.per_layer_projection_norm.weight",),
    "embedding_gate": ("per_layer_input_gate.weight",),
    "embedding_out": ("per_layer_projection.weight",),
    "embedding_output_norm": ("post_per_layer_input_norm.weight",),
    "layer_scale": ("layer_scalar",),
}
GEMMA4 = TensorNames(
    {**GEMMA.own, **_LAYER_EMBEDDINGS},
    in_mixtures={
        **{part: (f"experts.{{}}.{part}_proj.weight",) for part in ("gate", "up", "down")},
        "router": ("router.proj.weight",),
        "router_norm": ("router.scale",),
        "expert_scales": ("router.per_expert_scale",),
        "ffn_norm": ("pre_feedforward_layernorm_2.weight",),
        "ffn_part_norm": ("post_feedforward_layernorm_2.weight",),
    },
    where={"sets_aside": {"ffn_output_norm": ("post_feedforward_layernorm_1.weight",)}},
    respellings=(_LANGUAGE_MODEL,),
    unused=r"^(model\.)?(vision_tower|vision_embedder|embed_vision|audio_tower|embed_audio)\.",
)
PHI = TensorNames(
    {"qkv": ("self_attn.qkv_proj.weight",)} | dict.fromkeys(("gate", "up"), ("mlp.gate_up_proj.weight",)),
    fused_gate_up=True,
    turns_first_entries=True,
)
_GPT2_MODULES = {"qkv": "attn.c_attn", "attention_out": "attn.c_proj", "gate": "mlp.c_fc", "down": "mlp.c_proj"}
_GPT2_MODULES |= {"attention_norm": "ln_1", "ffn_norm": "ln_2"}
GPT2 = TensorNames(
    {ours: (f"{theirs}.weight",) for ours, theirs in _GPT2_MODULES.items()}
    | {f"{ours}_bias": (f"{theirs}.bias",) for ours, theirs in _GPT2_MODULES.items()},
    respellings=(
        (r"^transformer\.", ""),
        (r"^h\.", "layers."),
        (r"^wte\.", "embed_tokens."),
        (r"^wpe\.weight", POSITIONS),
        (r"^ln_f\.", "norm."),
    ),
    unused=r"\.attn\.(masked_)?bias$",  # the causal mask
    by_input=r"\.c_(attn|proj|fc)\.weight$",
)
EXPORT = TensorNames(
    {
        "attention_output_norm": ("attention_output_norm.weight",),
        "ffn_output_norm": ("ffn_output_norm.weight",),
        "router": ("mlp.router.weight",),
        "router_norm": ("mlp.router_norm.weight",),
        "expert_scales": ("mlp.expert_scales",),
        "ffn_part_norm": ("ffn_part_norm.weight",),
        "qkv": (*_projections("weight"), "self_attn.gate_proj.weight"),
        "qkv_bias": (*_projections("bias"), "self_attn.gate_proj.bias"),
        "delta_gates": ("self_attn.gates.weight",),
        "delta_convolution": ("self_attn.convolution",),
        "delta_log_rate": ("self_attn.log_rate",),
        "delta_time_bias": ("self_attn.time_bias",),
        "delta_norm": ("self_attn.norm.weight",),
        **_LAYER_EMBEDDINGS,
        "gate_v": ("mlp.gate_v.weight",),
        "gate_gain": ("mlp.gate_norm.weight",),
        "gate_u": ("mlp.gate_u.weight",),
        "threshold": ("mlp.threshold",),
        "gate_bias": ("mlp.gate_bias",),
        "attention_input_threshold": ("attention_input_threshold",),
        "attention_output_threshold": ("attention_output_threshold",),
        "input_threshold": ("mlp.input_threshold",),
        "activation_threshold": ("mlp.activation_threshold",),
        "product_threshold": ("mlp.product_threshold",),
        "rough_head": ("lm_head.rough_weight",),
        "rough_head_bias": ("lm_head.rough_bias",),
        "head_mean": ("lm_head.mean",),
    },
    where={"thinned": {"attention_out": ("attention_out.weight",), "attention_out_bias": ("attention_out.bias",)}},
    native=True,
)
# In an export, the module that holds a graded matrix's arrays.
_GRADED_MODULES = {"qkv": "qkv", "attention_out": "attention_out", "gate_v": "mlp.gate_v"}
_GRADED_MODULES |= {part: f"mlp.{part}_proj" for part in ("gate", "up", "down")}


@dataclass(frozen=True)
class GradedNames:
    """How an export holds a graded matrix: with the arrays of a cast file, except that it marks outliers in bytes.

    transformers converts every float to the dtype that it is asked for, which would change the number of a row.
    """

    spec: TensorSpec
    storage: GradedStorage

    def layouts(self) -> dict[str, Layout]:
        types = {ending: Layout(*type) for ending, type in self.storage.array_types().items()}
        types[".outlier_rows"] = Layout(np.dtype(np.uint8), self.storage.shape[:1])
        types[".outliers"] = types[".outliers"]._replace(dtype=np.dtype(np.float32))
        return {self._name(ending): layout for ending, layout in types.items()}

    def as_theirs(self, matrix: GradedWeights) -> dict[str, np.ndarray]:
        marks = np.isin(np.arange(matrix.shape[0]), matrix.outlier_rows).astype(np.uint8)
        arrays = matrix.arrays() | {".outlier_rows": marks, ".outliers": as_float32(matrix.outliers)}
        return {self._name(ending): array for ending, array in arrays.items()}

    def as_ours(self, read: Callable[[str], np.ndarray]) -> GradedWeights:
        arrays = {ending: read(self._name(ending)) for ending in self.storage.array_types()}
        arrays |= {ending: as_float32(array) for ending, array in arrays.items() if ending}
        rows = np.flatnonzero(arrays[".outlier_rows"]).astype(np.float32)
        if len(rows) != self.storage.outliers:
            raise CastrefError(f"{self._name('.outlier_rows')} must mark {self.storage.outliers} rows; it is damaged")
        arrays |= {".outlier_rows": rows, ".outliers": to_bf16(arrays[".outliers"])}
        return self.storage.assemble(arrays.__getitem__)

    def _name(self, ending: str) -> str:
        ending = {"": ".planes", ".outlier_rows": ".is_outlier"}.get(ending, ending)
        return f"model.layers.{self.spec.layer}.{_GRADED_MODULES[self.spec.part]}{ending}"


def graded_names(checkpoint: Checkpoint) -> dict[str, GradedNames]:
    """For each graded matrix of a model, by our name for it."""
    storages = {spec: checkpoint.storage(spec.name) for spec in checkpoint.config.tensors.values() if spec.is_matrix}
    return {spec.name: GradedNames(spec, each) for spec, each in storages.items() if isinstance(each, GradedStorage)}
