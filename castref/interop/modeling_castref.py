"""A cast model for transformers 5, which `castref export` copies beside the weights. It reads every weight.

Qwen3's classes give the masks, the cache and attention. This takes out what a model lacks, and adds the rest of what
`castref.reference` states. B is the batch, T the tokens and D the model's width.
"""

from copy import copy
from functools import cache
from inspect import signature
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, Qwen3Config, Qwen3ForCausalLM
from transformers.masking_utils import eager_mask
from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward as capped_attention
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer, Qwen3RMSNorm, Qwen3RotaryEmbedding

CAPPED = "castref_capped"  # transformers' usual attention would ignore a soft cap
AttentionInterface.register(CAPPED, capped_attention)
AttentionMaskInterface.register(CAPPED, eager_mask)

# The graded format, which castref's docs/format.md specifies: the positive levels at depths 1 to 3 and their units,
# and for each plane the shifts of a byte's four fields.
LEVELS = (
    (10, 33),
    (2, 6, 10, 14, 19, 25, 33, 44),
    (*range(1, 37, 2), 39, 41, 45, 49, 53, 57, 61, 65, 69, 75, 81, 89, 101, 117),
)
UNITS = (13 / 16, 1.0, 0.5)
SHIFTS = ((0, 2, 4, 6), (2, 0, 6, 4), (0, 2, 4, 6))
BLOCK, OUTLIER_ROWS = 64, 8


def activate(name: str | None, g: torch.Tensor, threshold: torch.Tensor | float = 0.0) -> torch.Tensor:
    if name in ("silu", "rs+"):
        value = functional.silu(g)
    elif name in ("gelu", "gelu_tanh", "rg+"):
        value = functional.gelu(g, approximate="none" if name == "gelu" else "tanh")
    elif name == "raised_gelu":
        value = (functional.gelu(g, approximate="tanh") + 0.125).masked_fill(g <= -1e4, 0)
    else:
        value = g
    return value.masked_fill(g <= threshold, 0) if name in ("relu", "rs+", "rg+") else value


def sparsify(values: torch.Tensor, threshold: torch.Tensor | None, sparse: torch.Tensor) -> torch.Tensor:
    """Zero the entries whose magnitude is at or below the threshold, where (B, T, 1) ``sparse`` is set."""
    return values if threshold is None else values.masked_fill((values.abs() <= threshold) & sparse, 0)


def frozen(*shape: int) -> nn.Parameter:
    """A tensor that the weights' file fills, and that no gradient changes."""
    return nn.Parameter(torch.zeros(shape), requires_grad=False)


def norm(config: Any) -> nn.Module:
    return (nn.LayerNorm if config.layer_norm else Qwen3RMSNorm)(config.hidden_size, eps=config.rms_norm_eps)


class CastrefConfig(Qwen3Config):
    model_type = "castref"


class Block(NamedTuple):
    """What attention or the FFN was given, from which a graded matrix chooses the scale of its thresholds."""

    normed: torch.Tensor  # (B, T, D)
    residual: torch.Tensor  # the same before the norm
    sparse: torch.Tensor  # (B, T, 1): whether thresholds act on the token


@cache
def rotation_factors(size: int) -> tuple[np.ndarray, np.ndarray]:
    """A graded row's rotation, which is its own inverse: a matrix that mixes its blocks, and one for within each."""

    def hadamard(size: int) -> np.ndarray:
        return np.kron([[1, 1], [1, -1]], hadamard(size // 2)) if size > 1 else np.ones((1, 1))

    power = size & -size
    angles = 2 * np.pi * np.outer(*[np.arange(size // power)] * 2) / (size // power)
    return np.kron((np.cos(angles) + np.sin(angles)) / size**0.5, hadamard(power // BLOCK)), hadamard(BLOCK)


def rotate(rows: torch.Tensor) -> torch.Tensor:
    rows = functional.pad(rows, (0, -rows.shape[-1] % BLOCK))
    across, within = map(rows.new_tensor, rotation_factors(rows.shape[-1]))
    return (across @ (rows.unflatten(-1, (-1, BLOCK)) @ within)).flatten(-2)


class Graded(nn.Module):
    """A matrix of which each entry reads its row at a depth from 0 to 3. Its rows are a run for each expert."""

    levels: torch.Tensor | None

    def __init__(self, config: Any, rows: int, columns: int, runs: int = 1, outliers: int = 0, bias: int = 0) -> None:
        """``bias`` is the size of the bias, or 0 for none."""
        super().__init__()
        self.depth_scale, self.runs, self.columns = config.depth_scale, runs, columns
        self.register_buffer("planes", torch.zeros(3, rows, -(-columns // BLOCK) * BLOCK // 4, dtype=torch.uint8))
        self.register_buffer("is_outlier", torch.zeros(rows, dtype=torch.uint8))
        self.register_buffer("levels", None, persistent=False)  # unpacked at the first call
        self.row_scales, self.column_scales, self.thresholds = frozen(rows), frozen(runs, columns), frozen(3, rows)
        self.probe, self.outliers = frozen(config.hidden_size + 4), frozen(outliers, columns)
        self.bias = nn.Parameter(torch.zeros(bias)) if bias else None

    def forward(self, entries: torch.Tensor, block: Block, apart: bool = False) -> torch.Tensor:
        """The sum of the rows, each times its entry. With ``apart``, the runs' sums lie side by side."""
        depths, factors = self.depths(entries, block), entries.float()
        exact = (depths == 3) & self.is_outlier.bool()
        scaled, rotated = factors * self.row_scales * ~exact, 0
        for depth, levels in enumerate(self.unpacked(), 1):
            chosen = (scaled * (depths == depth) * UNITS[depth - 1]).unflatten(-1, (self.runs, -1))
            rotated = rotated + torch.einsum("btri,ric->btrc", chosen, levels.float())
        y = rotate(rotated)[..., : self.columns] * self.column_scales
        y = y.flatten(-2) if apart else y.sum(-2)
        if len(self.outliers):
            y = y + (factors * exact)[..., self.is_outlier.bool()] @ self.outliers.float()
        return (y if self.bias is None else y + self.bias).to(entries.dtype)

    def project(self, x: torch.Tensor, depths: torch.Tensor) -> torch.Tensor:
        """For `up`: the dot product of each row, at its depth, with the input."""
        rotated, y = rotate(x.float()[..., None, :] * self.column_scales), 0
        for depth, levels in enumerate(self.unpacked(), 1):
            products = torch.einsum("btrc,ric->btri", rotated, levels.float()).flatten(-2)
            y = y + products * (depths == depth) * UNITS[depth - 1]
        y = y * self.row_scales
        return (y if self.bias is None else y + self.bias).to(x.dtype)

    def depths(self, entries: torch.Tensor, block: Block) -> torch.Tensor:
        """How many of its thresholds each entry is above in magnitude, once the probe has scaled them for its token."""
        weights, (of_size, constant, lowest, highest) = self.probe[:-4].float(), self.probe[-4:].float()
        size = block.residual.float().square().mean(-1) + 1e-12
        logs = (block.normed.float() @ weights + of_size * size.log() + constant).clamp(lowest, highest)
        scales = self.depth_scale * (-logs / 2).exp()[..., None] * block.sparse
        return 3 - sum((entries.abs() <= threshold * scales).byte() for threshold in self.thresholds)

    def unpacked(self) -> torch.Tensor:
        """The int8 levels at each depth: (3, runs, rows of a run, rotated columns)."""
        if self.levels is None:
            codes, found = 0, []
            for plane, shifts, half in zip(self.planes, SHIFTS, LEVELS, strict=True):
                blocks = plane.unflatten(-1, (-1, BLOCK // 4))
                codes = 4 * codes + torch.cat([blocks >> shift & 3 for shift in shifts], -1).flatten(-2)
                table = plane.new_tensor([*(-level for level in half), *half], dtype=torch.int8)
                found.append(table[codes.int()].unflatten(0, (self.runs, -1)))
            self.levels = torch.stack(found)
        return self.levels


def product(matrix: nn.Module, x: torch.Tensor, block: Block) -> torch.Tensor:
    return matrix(x, block) if isinstance(matrix, Graded) else matrix(x)


class Columns(nn.Module):
    """In place of a projection of attention: its part of the product with the graded matrix of all three."""

    def __init__(self, start: int, projection: nn.Linear) -> None:
        super().__init__()
        self.start, self.stop, self.bias = start, start + projection.out_features, projection.bias

    def forward(self, qkv: torch.Tensor) -> torch.Tensor:
        own = qkv[..., self.start : self.stop]
        return own if self.bias is None else own + self.bias


class CastrefMLP(nn.Module):
    """A mixture's experts are equal runs of the units."""

    def __init__(self, config: Any, index: int) -> None:
        super().__init__()
        d_model, d_ff, self.experts = config.hidden_size, config.intermediate_size, config.experts
        if index in config.dense_layers:
            d_ff, self.experts = config.dense_d_ff, None
        self.rank, self.activation, self.up_activation = config.gate_rank, config.hidden_act, config.up_activation
        if self.experts:
            self.router = nn.Linear(d_model, self.experts["count"], bias=False)
        if self.rank is None:
            self.gate_proj = nn.Linear(d_model, d_ff, bias=False)
        else:
            self.gate_v, self.gate_u = nn.Linear(d_model, self.rank, bias=False), nn.Linear(self.rank, d_ff, bias=False)
            self.gate_norm = nn.RMSNorm(self.rank, eps=1e-6)
        self.gate_bias = nn.Parameter(torch.zeros(d_ff)) if config.ffn_bias else None
        self.threshold = frozen(d_ff)
        self.up_proj = nn.Linear(d_model, d_ff, bias=config.ffn_bias) if config.gated else None
        self.down_proj = nn.Linear(d_ff, d_model, bias=config.ffn_bias)
        self.input_threshold = frozen(d_model) if config.thinned else None
        self.activation_threshold = frozen(d_ff) if config.thinned else None
        self.product_threshold = frozen(d_ff) if config.thinned and config.gated else None
        if config.depth_scale is not None:
            runs = self.experts["count"] if self.experts else 1
            if self.rank is None:
                self.gate_proj = Graded(config, runs * d_model, d_ff // runs, runs)
            else:
                self.gate_v = Graded(config, d_model, self.rank)
            self.up_proj = Graded(config, d_ff, d_model, runs, bias=d_ff * config.ffn_bias) if config.gated else None
            outliers = min(OUTLIER_ROWS, d_ff // 8)
            self.down_proj = Graded(config, d_ff, d_model, runs, outliers, d_model * config.ffn_bias)

    def forward(self, block: Block) -> torch.Tensor:
        x, _, sparse = block
        hidden = self.gated(sparsify(x, self.input_threshold, sparse), block)
        hidden = sparsify(hidden, self.activation_threshold, sparse)
        if isinstance(self.up_proj, Graded):  # the gate's activation chooses the depth, and at depth 0 a unit is dead
            depths = self.up_proj.depths(hidden, block)
            hidden = hidden * (depths > 0) * activate(self.up_activation, self.up_proj.project(x, depths))
        elif self.up_proj is not None:
            hidden = hidden * activate(self.up_activation, self.up_proj(x))
        if self.experts:
            hidden = hidden * self.expert_weights(x).repeat_interleave(hidden.shape[-1] // self.experts["count"], -1)
        return product(self.down_proj, sparsify(hidden, self.product_threshold, sparse), block)

    def gated(self, x: torch.Tensor, block: Block) -> torch.Tensor:
        if self.rank is not None:
            tiled = torch.arange(len(self.threshold), device=x.device) % x.shape[-1]
            g = x[..., tiled] + self.gate_u(self.gate_norm(product(self.gate_v, x, block)))
        elif isinstance(self.gate_proj, Graded):  # each expert has rows of its own for the input
            g = self.gate_proj(x.tile(self.gate_proj.runs), block, apart=True)
        else:
            g = self.gate_proj(x)
        return activate(self.activation, g if self.gate_bias is None else g + self.gate_bias, self.threshold)

    def expert_weights(self, x: torch.Tensor) -> torch.Tensor:
        """(B, T, experts), with zeros for those that are not taken. Of equal logits the first wins."""
        logits = self.router(x).float()
        places = logits.argsort(dim=-1, descending=True, stable=True).argsort(dim=-1)
        scores = logits.softmax(-1) if self.experts["scores"] == "softmax" else activate("rs+", logits)
        scores = scores * (places < self.experts["active"])
        return (scores / scores.sum(-1, keepdim=True) if self.experts["normalise"] else scores).to(x.dtype)


class LayerRope(nn.Module):
    """A layer's cosines and sines. Entries i and i + head_dim / 2 rotate together, in the first pairs or in all."""

    def __init__(self, config: Any, index: int) -> None:
        super().__init__()
        own, stated = copy(config), config.rope_parameters
        if config.layer_types[index] == "sliding_attention":
            stated = getattr(config, "window_rope_parameters", stated)
        own.head_dim = int(config.head_dim * config.rope_parameters.get("partial_rotary_factor", 1))
        own.rope_parameters, own.partial_rotary_factor = stated | {"partial_rotary_factor": 1.0}, None
        self.rotary = None if index in config.unrotated_layers else Qwen3RotaryEmbedding(own)
        self.pairs = config.head_dim // 2
        self.switch = stated["original_max_position_embeddings"] if stated["rope_type"] == "longrope" else None

    def forward(self, x: torch.Tensor, position_ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self.switch and 0 < position_ids[:, 0].max() <= self.switch <= position_ids.max():
            raise ValueError(f"LongRoPE outdates the KV cache after {self.switch} tokens; give use_cache=False")
        cos = x.new_ones(*position_ids.shape, 2, self.pairs)
        sin = torch.zeros_like(cos)
        if self.rotary is not None:
            for whole, part in zip((cos, sin), self.rotary(x, position_ids), strict=True):
                whole[..., : part.shape[-1] // 2] = part.unflatten(-1, (2, -1))
        return cos.flatten(-2), sin.flatten(-2)


class CastrefLayer(Qwen3DecoderLayer):
    def __init__(self, config: Any, own: Any, index: int) -> None:
        """Qwen3's parts take ``config``, and castref's take ``own``."""
        super().__init__(config, index)
        self.first_sparse, self.residual_scale = 1 if own.first_unthinned else 0, own.residual_scale
        self.attention_options = {"softcap": own.attention_cap} if own.attention_cap else {}
        self.mlp, self.rope = CastrefMLP(own, index), LayerRope(own, index)
        self.input_layernorm, self.post_attention_layernorm = norm(own), norm(own)
        for name in ("attention_output_norm", "ffn_output_norm"):
            setattr(self, name, Qwen3RMSNorm(own.hidden_size, own.rms_norm_eps) if own.output_norms else nn.Identity())

        attention = self.self_attn
        attention.scaling = own.attention_scale or attention.scaling
        if not own.qk_norm:
            attention.q_norm, attention.k_norm = nn.Identity(), nn.Identity()
        self.query_growth = own.query_growth
        if self.query_growth:
            attention.q_norm.register_forward_hook(self.grow_queries)
        if not own.qkv_bias:
            attention.q_proj.bias = attention.k_proj.bias = attention.v_proj.bias = None
        if not own.attention_out_bias:
            attention.o_proj.bias = None
        self.attention_input_threshold = frozen(own.hidden_size) if own.thinned else None
        self.attention_output_threshold = frozen(attention.o_proj.in_features) if own.thinned else None
        self.qkv, self.attention_out = nn.Identity(), nn.Identity()
        if own.thinned:  # a threshold comes between the heads and their projection
            self.attention_out, attention.o_proj = attention.o_proj, self.attention_out
        if own.depth_scale is not None:
            d_model, start = own.hidden_size, 0
            for name in ("q_proj", "k_proj", "v_proj"):
                setattr(attention, name, Columns(start, getattr(attention, name)))
                start = getattr(attention, name).stop
            self.qkv = Graded(own, d_model, start, outliers=min(OUTLIER_ROWS, d_model // 8))
            heads = self.attention_out.in_features
            self.attention_out = Graded(own, heads, d_model, bias=d_model * own.attention_out_bias)

    def grow_queries(self, norm: nn.Module, arguments: tuple, queries: torch.Tensor) -> torch.Tensor:
        spans = (self.position_ids // self.query_growth["span"])[..., None, None]  # (B, T, 1, 1)
        return queries * (1 + self.query_growth["rate"] * spans.log1p()).to(queries.dtype)

    def forward(self, hidden_states: torch.Tensor, *, position_ids: torch.Tensor, **options: Any) -> torch.Tensor:
        self.position_ids = position_ids  # for `grow_queries`
        sparse = (position_ids >= self.first_sparse)[..., None]  # (B, T, 1)
        options |= {"position_embeddings": self.rope(hidden_states, position_ids), **self.attention_options}
        block = Block(self.input_layernorm(hidden_states), hidden_states, sparse)
        x = product(self.qkv, sparsify(block.normed, self.attention_input_threshold, sparse), block)
        heads, _ = self.self_attn(hidden_states=x, position_ids=position_ids, **options)
        y = product(self.attention_out, sparsify(heads, self.attention_output_threshold, sparse), block)
        hidden_states = hidden_states + self.residual_scale * self.attention_output_norm(y)
        y = self.mlp(Block(self.post_attention_layernorm(hidden_states), hidden_states, sparse))
        return hidden_states + self.residual_scale * self.ffn_output_norm(y)


def count_positions_past_padding(model: nn.Module, arguments: tuple, options: dict[str, Any]) -> tuple[tuple, dict]:
    """Make a text's first token position 0. `generate` does so, but a plain call would count the padding before it."""
    options = dict(zip(signature(model.forward).parameters, arguments, strict=False)) | options
    mask = options.get("attention_mask")
    if options.get("position_ids") is None and isinstance(mask, torch.Tensor) and mask.ndim == 2:
        inputs = options["inputs_embeds"] if options.get("input_ids") is None else options["input_ids"]
        positions = (mask.long().cumsum(-1) - 1).clamp(min=0)  # (B, those in the cache + T)
        options["position_ids"] = positions[:, -inputs.shape[1] :]
    return (), options


class CastrefHead(nn.Linear):
    """With ``exact_rows``, a low-bit head scores every token, and that many of the best are rescored, ties too."""

    def __init__(self, config: Any) -> None:
        super().__init__(config.hidden_size, config.vocab_size, bias=False)
        self.exact_rows, self.scale, self.cap = config.exact_rows, config.logit_scale, config.logit_cap
        if self.exact_rows:
            self.rough_weight = frozen(config.vocab_size, config.hidden_size)
            self.rough_bias = frozen(config.vocab_size)
            self.mean = frozen(config.hidden_size)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scores = super().forward(x)
        if self.exact_rows:
            low_bit = functional.linear(x, self.rough_weight, self.rough_bias)
            last = low_bit.topk(self.exact_rows).values[..., -1:]
            scores = torch.where(low_bit >= last, scores, low_bit + x @ self.mean[:, None])
        return self.cap * torch.tanh(scores * (self.scale / self.cap)) if self.cap else scores * self.scale


class CastrefForCausalLM(Qwen3ForCausalLM):
    config_class = CastrefConfig
    _no_split_modules: ClassVar = ["CastrefLayer"]

    def __init__(self, config: Any) -> None:
        own = copy(config)
        config.hidden_act = "relu"  # for the FFNs that are replaced below
        super().__init__(config)
        self.model.layers = nn.ModuleList(CastrefLayer(config, own, index) for index in range(own.num_hidden_layers))
        config.hidden_act = own.hidden_act
        if own.attention_cap:
            config._attn_implementation = CAPPED
        self.model.norm, self.lm_head = norm(own), CastrefHead(own)
        if own.learned_positions:
            self.model.positions = nn.Parameter(torch.zeros(own.max_position_embeddings, own.hidden_size))
        self.model.register_forward_pre_hook(count_positions_past_padding, with_kwargs=True)
        self.model.layers[0].register_forward_pre_hook(self.finish_embedding, with_kwargs=True)
        self.post_init()

    def finish_embedding(self, layer: nn.Module, arguments: tuple, options: dict[str, Any]) -> tuple[tuple, dict]:
        """Scale the embeddings and add their positions, which are not known before the first layer is called."""
        x = arguments[0] * self.config.embedding_scale
        if self.config.learned_positions:
            x = x + self.model.positions[options["position_ids"]]
        return (x, *arguments[1:]), options
