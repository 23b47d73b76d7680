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
    when_sparsified: Names = field(default_factory=dict)  # and in a model with activation sparsity
    respellings: tuple[tuple[str, str], ...] = ()  # patterns that take a stored name to the one that is listed
    unused: str | None = None  # a pattern for stored tensors that text does not need
    by_input: str | None = None  # a pattern for matrices that are stored with a row for each input
    gain_offset: float = 0.0  # added to every norm's weight
    fused_gate_up: bool = False  # whether one matrix has the gate's rows and then those of `up`
    turns_first_entries: bool = False  # whether a partial RoPE pairs entry i with i + pairs, and not i + head_dim / 2

    def usual_name(self, name: str) -> str:
        """A stored tensor's name as `of` gives it. A model without its head is saved without "model."."""
        for pattern, replacement in self.respellings:
            name = re.sub(pattern, replacement, name)
        return f"model.{name}" if name.startswith(("embed_tokens.", "layers.", "norm.")) else name

    def is_unused(self, name: str) -> bool:
        """Older versions of transformers stored RoPE's frequencies, which follow from the config."""
        return name.endswith("rotary_emb.inv_freq") or bool(self.unused and re.search(self.unused, name))

    def of(self, config: ModelConfig, spec: TensorSpec) -> dict[str, tuple[int, ...]]:
        """The names and shapes of the tensors that make up ours, in order. Theirs have a row for each output."""
        layer = config if spec.layer is None else config.layers[spec.layer]
        tables = (self.when_sparsified if config.thinned else {}, self.in_mixtures if layer.experts else {}, self.own)
        names = next(table[spec.part] for table in (*tables, _USUAL) if spec.part in table)
        if names and "{}" in names[0]:
            names = tuple(map(names[0].format, range(layer.n_experts)))
        if spec.kind.sizes[0] == "qkv_size" and len(names) == 3:
            heights = [rows.stop - rows.start for rows in config.qkv_rows]
        elif self._is_half(spec):
            heights = [2 * spec.shape[0]]
        else:
            heights = [spec.shape[0] // len(names) for _ in names]
        prefix = "" if spec.layer is None else f"model.layers.{spec.layer}."
        shapes = {prefix + name: (height, *spec.shape[1:]) for name, height in zip(names, heights, strict=True)}
        return {name: shape[::-1] if spec.kind.by_input else shape for name, shape in shapes.items()}

    def as_ours(self, config: ModelConfig, spec: TensorSpec, joined: np.ndarray) -> np.ndarray:
        """Our tensor, from the joined rows of those that `of` lists."""
        if self.gain_offset and spec.role is Role.GAIN:
            return joined + np.float32(self.gain_offset)
        if self._is_half(spec):
            return np.split(joined, 2)[0 if spec.role is Role.GATE else 1].copy()
        if self.turns_first_entries and config.rotary_pairs and spec.kind.sizes[0] == "qkv_size":
            return joined[_rows_in_our_pairs(config)]
        return joined

    def _is_half(self, spec: TensorSpec) -> bool:
        return self.fused_gate_up and spec.role in (Role.GATE, Role.UP)


def _rows_in_our_pairs(config: ModelConfig) -> np.ndarray:
    """An order for the rows of ``qkv``. Queries and keys move alike within each head, so no score changes."""
    pairs, still = config.turning_pairs, config.head_dim // 2 - config.turning_pairs
    first, second, third, fourth = np.split(np.arange(config.head_dim), np.cumsum([pairs, pairs, still]))
    rows = np.arange(config.qkv_size).reshape(-1, config.head_dim)
    turned = config.n_heads + config.n_kv_heads
    rows[:turned] = rows[:turned, np.concatenate([first, third, second, fourth])]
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
    when_sparsified={"attention_out": ("attention_out.weight",), "attention_out_bias": ("attention_out.bias",)},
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
