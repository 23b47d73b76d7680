"""A cast model for transformers 5, which `castref export` copies beside the weights. It reads every weight.

Qwen3's classes give the masks, the cache and the loop over the layers. This takes out what a model lacks, and adds the
rest of what `castref.reference` states. B is the batch, T the tokens and D the model's width.
"""

from copy import copy
from dataclasses import dataclass, field
from functools import cache
from inspect import signature
from itertools import accumulate, pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, Qwen3Config, Qwen3ForCausalLM
from transformers.masking_utils import create_masks_for_generate, eager_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward as capped_attention
from transformers.models.qwen3.modeling_qwen3 import (
    Qwen3Attention,
    Qwen3DecoderLayer,
    Qwen3RMSNorm,
    Qwen3RotaryEmbedding,
    apply_rotary_pos_emb,
)
from transformers.models.qwen3_next.modeling_qwen3_next import (
    torch_chunk_gated_delta_rule,
    torch_recurrent_gated_delta_rule,
)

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

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "gate_proj")
GROUP_KEYS = {"n_kv_heads": "num_key_value_heads", "d_ff": "intermediate_size"}  # as the config calls them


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


def output_norm(config: Any) -> nn.Module:
    return Qwen3RMSNorm(config.hidden_size, config.rms_norm_eps) if config.output_norms else nn.Identity()


def cache_in(options: dict[str, Any]) -> Any:
    """Take the cache out of a call's options. Earlier versions of transformers give it another name."""
    new, old = options.pop("cache", None), options.pop("past_key_values", None)
    return old if new is None else new


class CastrefConfig(Qwen3Config):
    model_type = "castref"

    def changes_in(self, index: int) -> dict[str, Any]:
        """The settings in which a layer differs from the model."""
        changes = {"experts": None, "intermediate_size": self.dense_d_ff} if index in self.dense_layers else {}
        for group in self.layer_groups:
            if index in group["layers"]:
                stated = {key: value for key, value in group.items() if key != "layers" and value is not None}
                changes |= {GROUP_KEYS.get(key, key): value for key, value in stated.items()}
        return changes

    def of_layer(self, index: int) -> Any:
        """A copy with a layer's own settings, ``rotary_pairs`` among them."""
        own, share = copy(self), self.rope_parameters.get("partial_rotary_factor")
        own.rotary_pairs = share and int(self.head_dim * share) // 2
        for key, value in self.changes_in(index).items():
            setattr(own, key, value)
        own.rotary_pairs = own.rotary_pairs or own.head_dim // 2
        return own

    @property
    def kv_sharing_modes(self) -> list[str | None]:
        """Tells transformers which layers keep nothing in the cache."""
        mixers = (self.changes_in(index).get("mixer", self.mixer) for index in range(self.num_hidden_layers))
        return ["reuse" if mixer in ("shared_kv", "none") else None for mixer in mixers]


@dataclass
class Shared:
    """What the layers of one call hand on, beside the residual stream."""

    ids: torch.Tensor | None
    embeddings: dict[int, torch.Tensor] = field(default_factory=dict)  # (B, T, P), for each layer that has its own
    aside: dict[int, torch.Tensor] = field(default_factory=dict)  # an FFN's output, by the layer that joins it
    kv: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)  # of the layers that others read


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
    """In place of a mixer's projection: its part of the product with the graded matrix of them all."""

    def __init__(self, start: int, stop: int, bias: bool) -> None:
        super().__init__()
        self.start, self.stop, self.bias = start, stop, nn.Parameter(torch.zeros(stop - start)) if bias else None

    def forward(self, qkv: torch.Tensor) -> torch.Tensor:
        own = qkv[..., self.start : self.stop]
        return own if self.bias is None else own + self.bias


class CastrefMLP(nn.Module):
    """A mixture's experts are equal runs of the units."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        d_model, d_ff, self.experts = config.hidden_size, config.intermediate_size, config.experts
        self.rank, self.activation, self.up_activation = config.gate_rank, config.hidden_act, config.up_activation
        if self.experts:
            self.router = nn.Linear(d_model, self.experts["count"], bias=False)
            self.router_norm = Qwen3RMSNorm(d_model, config.rms_norm_eps) if config.scaled_router else None
            self.expert_scales = nn.Parameter(torch.ones(self.experts["count"])) if config.scaled_router else 1.0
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
            hidden = hidden * self.expert_weights(block).repeat_interleave(
                hidden.shape[-1] // self.experts["count"], -1
            )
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

    def expert_weights(self, block: Block) -> torch.Tensor:
        """(B, T, experts), with zeros for those that are not taken. Of equal logits the first wins."""
        x = block.normed if self.router_norm is None else self.router_norm(block.residual)
        shared = self.experts["shared"]
        logits, of_shared = self.router(x).float().split([self.experts["count"] - shared, shared], -1)
        places = logits.argsort(dim=-1, descending=True, stable=True).argsort(dim=-1)
        scores = logits.softmax(-1) if self.experts["scores"] == "softmax" else activate("rs+", logits)
        scores = scores * (places < self.experts["active"] - shared)
        scores = scores / scores.sum(-1, keepdim=True) if self.experts["normalise"] else scores
        return (torch.cat([scores, of_shared.sigmoid()], -1) * self.expert_scales).to(x.dtype)


class LayerRope(nn.Module):
    """A layer's cosines and sines. Entries i and i + head_dim / 2 rotate together, in the first pairs or in all."""

    def __init__(self, config: Any, index: int) -> None:
        super().__init__()
        own, stated = copy(config), config.rope_parameters
        if config.layer_types[index] == "sliding_attention":
            stated = getattr(config, "window_rope_parameters", stated)
        own.head_dim = 2 * config.rotary_pairs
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


class Mixer(nn.Module):
    """The block in which a token learns of the earlier ones. Its first argument is what `project` takes."""

    def add_projections(self, config: Any, sizes: list[int], output_size: int) -> None:
        """``sizes`` are those of `PROJECTIONS`, and 0 leaves one out."""
        self.qkv_size, self.output_size = sum(sizes), output_size
        for name, (start, stop) in zip(PROJECTIONS, pairwise([0, *accumulate(sizes)]), strict=True):
            if start == stop:
                setattr(self, name, None)
            elif config.depth_scale is None:
                setattr(self, name, nn.Linear(config.hidden_size, stop - start, bias=config.qkv_bias))
            else:
                setattr(self, name, Columns(start, stop, config.qkv_bias))
        self.o_proj = nn.Linear(output_size, config.hidden_size, bias=config.attention_out_bias)

    def project(self, x: torch.Tensor) -> list[Any]:
        """The queries, keys, values and gates, or None. In a graded model, ``x`` is their product with its matrix."""
        return [None if (part := getattr(self, name)) is None else part(x) for name in PROJECTIONS]


class CastrefAttention(Mixer, Qwen3Attention):
    def __init__(self, config: Any, own: Any, index: int) -> None:
        """``own`` has the layer's settings, and ``config`` the model's, such as attention's implementation."""
        super().__init__(own, index)
        self.config, self.rope, self.query_growth = config, LayerRope(own, index), own.query_growth
        self.scaling = own.attention_scale or own.head_dim**-0.5
        self.cap = {"softcap": own.attention_cap} if own.attention_cap else {}
        q = own.num_attention_heads * own.head_dim
        kv = 0 if own.mixer == "shared_kv" else own.num_key_value_heads * own.head_dim
        self.add_projections(own, [q, kv, kv * (own.mixer == "attention"), q * own.attention_gate], q)
        self.q_norm = Qwen3RMSNorm(own.head_dim, own.rms_norm_eps) if own.qk_norm else nn.Identity()
        self.k_norm = Qwen3RMSNorm(own.head_dim, own.rms_norm_eps) if own.qk_norm and kv else nn.Identity()
        self.v_norm = nn.RMSNorm(own.head_dim, own.rms_norm_eps, False) if own.value_norm else nn.Identity()
        # A layer with no keys reads those of the latest one of its kind.
        self.kind = self.sliding_window, self.rope.rotary is None, own.rotary_pairs, own.num_key_value_heads, q
        self.source, self.is_source = index, False

    def forward(self, x: torch.Tensor, block: Block, shared: Shared, mask: Any, **options: Any) -> tuple[Any, Any]:
        def heads(values: torch.Tensor, norm: nn.Module) -> torch.Tensor:
            return norm(values.unflatten(-1, (-1, self.head_dim))).transpose(1, 2)  # (B, heads, T, head_dim)

        (q, k, v, gates), positions, past = self.project(x), options["position_ids"], cache_in(options)
        q, angles = heads(q, self.q_norm), self.rope(x, positions)
        if k is None:
            q, _ = apply_rotary_pos_emb(q, q[:, :0], *angles)
            k, v = (each.to(q.device) for each in shared.kv[self.source])
        else:
            v = heads(k if v is None else v, self.v_norm)
            q, k = apply_rotary_pos_emb(q, heads(k, self.k_norm), *angles)
            k, v = (k, v) if past is None else past.update(k, v, self.layer_idx)
        if self.is_source:
            shared.kv[self.layer_idx] = k, v
        if self.query_growth:
            spans = (positions // self.query_growth["span"])[:, None, :, None]
            q = q * (1 + self.query_growth["rate"] * spans.log1p()).to(q.dtype)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, capped_attention)
        options |= self.cap | {"dropout": self.attention_dropout if self.training else 0.0}
        out, shares = attend(self, q, k, v, mask, scaling=self.scaling, sliding_window=self.sliding_window, **options)
        out = out.reshape(*x.shape[:-1], -1)
        return self.o_proj(out if gates is None else out * gates.sigmoid()), shares


class DeltaNet(Mixer):
    """Gated DeltaNet. The cache has the convolution's latest inputs and each head's state."""

    def __init__(self, config: Any, index: int) -> None:
        super().__init__()
        sizes, self.layer_idx = config.delta_net, index
        self.heads, self.key_dim, self.taps = sizes["value_heads"], sizes["key_dim"], sizes["taps"]
        keys, values = sizes["key_heads"] * self.key_dim, self.heads * sizes["value_dim"]
        self.channels, self.repeats = [keys, keys, values], self.heads // sizes["key_heads"]
        self.add_projections(config, [*self.channels, values], values)
        self.gates = nn.Linear(config.hidden_size, 2 * self.heads, bias=False)
        self.convolution = nn.Parameter(torch.zeros(self.taps * sum(self.channels)))
        self.log_rate, self.time_bias = nn.Parameter(torch.zeros(self.heads)), nn.Parameter(torch.zeros(self.heads))
        self.norm = Qwen3RMSNorm(sizes["value_dim"], config.rms_norm_eps)

    def forward(self, x: torch.Tensor, block: Block, shared: Shared, mask: Any, **options: Any) -> tuple[Any, Any]:
        """``mask`` is (B, T) with zeros for padding, which then leaves an empty state empty; or None."""
        (*qkv, z), past = self.project(x), cache_in(options)
        state = None if past is None else past.get_recurrent_state(self.layer_idx)
        inputs = torch.cat(qkv, -1)
        q, k, v = self.convolved(inputs if mask is None else inputs * mask[..., None], past).split(self.channels, -1)
        q, k = (each.unflatten(-1, (-1, self.key_dim)).repeat_interleave(self.repeats, 2) for each in (q, k))
        writing, time = self.gates(block.normed).chunk(2, -1)
        log_decays = -self.log_rate.float().exp() * functional.softplus(time.float() + self.time_bias)
        out = self.recalled((q, k, v.unflatten(-1, (self.heads, -1)), log_decays, writing.sigmoid()), state, past)
        return self.o_proj(self.norm(out).flatten(-2) * functional.silu(z)), None

    def convolved(self, inputs: torch.Tensor, past: Any) -> torch.Tensor:
        tokens, inputs = inputs.shape[1], inputs.mT  # (B, channels, T)
        if past is not None:
            inputs = past.update_conv_state(inputs, self.layer_idx, conv_kernel_size=self.taps)
        windows = functional.pad(inputs, (self.taps - 1, 0)).unfold(-1, self.taps, 1)[:, :, -tokens:]
        return functional.silu(torch.einsum("bctk,kc->btc", windows, self.convolution.view(self.taps, -1)))

    def recalled(self, inputs: tuple[torch.Tensor, ...], state: torch.Tensor | None, past: Any) -> torch.Tensor:
        """The delta rule. To take drafted tokens back, the cache may ask for the state before each of the last few."""
        tokens, outputs, states = inputs[0].shape[1], [], []
        drafted = 0 if past is None else past.get_recurrent_states_to_keep(self.layer_idx)
        for start, stop in pairwise([0, *range(max(tokens - drafted, 1), tokens + 1)]):
            rule = torch_recurrent_gated_delta_rule if stop - start == 1 else torch_chunk_gated_delta_rule
            own = (each[:, start:stop] for each in inputs)
            out, state = rule(*own, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True)
            outputs.append(out)
            states.append(state)
        if past is not None:
            past.update_recurrent_state(states, self.layer_idx)
        return torch.cat(outputs, 1)


class CastrefLayer(Qwen3DecoderLayer):
    def __init__(self, config: Any, index: int) -> None:
        super(Qwen3DecoderLayer, self).__init__()  # it has none of Qwen3's parts
        own, d_model = config.of_layer(index), config.hidden_size
        self.index, self.sets_aside, self.has_mixer = index, own.sets_aside, own.mixer != "none"
        self.attention_type = own.layer_types[index]  # by which some versions of transformers choose its mask
        self.first_sparse, self.residual_scale = 1 if own.first_unthinned else 0, own.residual_scale
        if self.has_mixer:
            self.add_mixer(config, own)
        else:
            self.ffn_part_norm = output_norm(own)
        self.post_attention_layernorm, self.mlp, self.ffn_output_norm = norm(own), CastrefMLP(own), output_norm(own)
        self.has_embedding = bool(own.layer_embedding_dim) and not own.sets_aside
        if self.has_embedding:
            self.per_layer_input_gate = nn.Linear(d_model, own.layer_embedding_dim, bias=False)
            self.per_layer_projection = nn.Linear(own.layer_embedding_dim, d_model, bias=False)
            self.post_per_layer_input_norm = output_norm(own)
        self.layer_scalar = nn.Parameter(torch.ones(1)) if own.layer_scales and not own.sets_aside else None

    def add_mixer(self, config: Any, own: Any) -> None:
        mixer = DeltaNet(own, self.index) if own.mixer == "delta_net" else CastrefAttention(config, own, self.index)
        self.input_layernorm, self.self_attn, self.attention_output_norm = norm(own), mixer, output_norm(own)
        d_model = own.hidden_size
        self.attention_input_threshold = frozen(d_model) if own.thinned else None
        self.attention_output_threshold = frozen(mixer.output_size) if own.thinned else None
        self.qkv, self.attention_out = nn.Identity(), nn.Identity()
        if own.thinned:  # a threshold comes between the heads and their projection
            self.attention_out, mixer.o_proj = mixer.o_proj, self.attention_out
        if own.depth_scale is not None:
            self.qkv = Graded(own, d_model, mixer.qkv_size, outliers=min(OUTLIER_ROWS, d_model // 8))
            self.attention_out = Graded(own, mixer.output_size, d_model, bias=d_model * own.attention_out_bias)

    def forward(self, x: torch.Tensor, *, shared: Shared, attention_mask: Any, **options: Any) -> torch.Tensor:
        sparse = (options["position_ids"] >= self.first_sparse)[..., None]  # (B, T, 1)
        del options["position_embeddings"]  # each layer has a RoPE of its own
        if self.has_mixer:
            block = Block(self.input_layernorm(x), x, sparse)
            given = product(self.qkv, sparsify(block.normed, self.attention_input_threshold, sparse), block)
            heads, _ = self.self_attn(given, block, shared, attention_mask, **options)
            y = product(self.attention_out, sparsify(heads, self.attention_output_threshold, sparse), block)
            x = x + self.residual_scale * self.attention_output_norm(y)
        y = self.mlp(Block(self.post_attention_layernorm(x), x, sparse))
        if self.sets_aside:
            shared.aside[self.index + 1] = self.ffn_output_norm(y)
            return x
        if not self.has_mixer:
            y = shared.aside[self.index].to(y.device) + self.ffn_part_norm(y)
        x = x + self.residual_scale * self.ffn_output_norm(y)
        if self.has_embedding:
            y = activate("gelu_tanh", self.per_layer_input_gate(x)) * shared.embeddings[self.index].to(x.device)
            x = x + self.residual_scale * self.post_per_layer_input_norm(self.per_layer_projection(y))
        return x if self.layer_scalar is None else x * self.layer_scalar


def find_kv_sources(model: nn.Module) -> None:
    latest = {}
    for attention in model.modules():
        if isinstance(attention, CastrefAttention) and attention.k_proj is not None:
            latest[attention.kind] = attention
        elif isinstance(attention, CastrefAttention):
            attention.source, latest[attention.kind].is_source = latest[attention.kind].layer_idx, True


def count_positions_past_padding(model: nn.Module, arguments: tuple, options: dict[str, Any]) -> tuple[tuple, dict]:
    """Make a text's first token position 0. `generate` does so, but a plain call would count the padding before it."""
    options = dict(zip(signature(model.forward).parameters, arguments, strict=False)) | options
    mask = options.get("attention_mask")
    if options.get("position_ids") is None and isinstance(mask, torch.Tensor) and mask.ndim == 2:
        inputs = options["inputs_embeds"] if options.get("input_ids") is None else options["input_ids"]
        positions = (mask.long().cumsum(-1) - 1).clamp(min=0)  # (B, those in the cache + T)
        options["position_ids"] = positions[:, -inputs.shape[1] :]
    return (), options


def add_layers_inputs(model: nn.Module, arguments: tuple, options: dict[str, Any]) -> tuple[tuple, dict]:
    """Give the layers their `Shared`, and the masks if there is a DeltaNet, for which Qwen3 would make none."""
    ids, mask = options.get("input_ids"), options.get("attention_mask")
    if "linear_attention" in model.config.layer_types and not isinstance(mask, dict):
        x = options["inputs_embeds"] if ids is None else model.embed_tokens(ids)
        mask = create_masks_for_generate(model.config, x, mask, cache_in(dict(options)), options.get("position_ids"))
    return arguments, options | {"attention_mask": mask, "shared": Shared(ids)}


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
        activation, config.hidden_act = config.hidden_act, "relu"  # for the FFNs that are replaced below
        super().__init__(config)
        config.hidden_act, model = activation, self.model
        model.layers = nn.ModuleList(CastrefLayer(config, index) for index in range(config.num_hidden_layers))
        find_kv_sources(model)
        if config.attention_cap:
            config._attn_implementation = CAPPED
        model.norm, self.lm_head = norm(config), CastrefHead(config)
        if config.learned_positions:
            model.positions = nn.Parameter(torch.zeros(config.max_position_embeddings, config.hidden_size))
        self.embedded_layers = [layer.index for layer in model.layers if layer.has_embedding]
        if self.embedded_layers:
            size = len(self.embedded_layers) * config.layer_embedding_dim
            model.embed_tokens_per_layer = nn.Embedding(config.vocab_size, size)
            model.per_layer_model_projection = nn.Linear(config.hidden_size, size, bias=False)
            model.per_layer_projection_norm = Qwen3RMSNorm(config.layer_embedding_dim, config.rms_norm_eps)
        model.register_forward_pre_hook(count_positions_past_padding, with_kwargs=True)
        model.register_forward_pre_hook(add_layers_inputs, with_kwargs=True)
        model.layers[0].register_forward_pre_hook(self.finish_embedding, with_kwargs=True)
        self.post_init()

    def _get_static_cache_init_shape(self) -> Any:
        """With None, each layer of a static cache takes the shape of its first keys, and not the model's."""
        return None if self.config.layer_groups else super()._get_static_cache_init_shape()

    def finish_embedding(self, layer: nn.Module, arguments: tuple, options: dict[str, Any]) -> tuple[tuple, dict]:
        """Scale the embeddings and add their positions, which are not known before the first layer is called."""
        x, shared = arguments[0] * self.config.embedding_scale, options["shared"]
        if self.config.learned_positions:
            x = x + self.model.positions[options["position_ids"]]
        if self.embedded_layers:
            shared.embeddings = dict(zip(self.embedded_layers, self.layer_embeddings(shared.ids, x), strict=True))
        return (x, *arguments[1:]), options

    def layer_embeddings(self, ids: torch.Tensor | None, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """For each layer, (B, T, P): a row of a table, joined with a projection of the token's embedding ``x``."""
        if ids is None:
            raise ValueError("this model's layers look up each token's id; give input_ids, and not inputs_embeds")
        model, size = self.model, self.config.layer_embedding_dim
        rows = model.embed_tokens_per_layer(ids).unflatten(-1, (-1, size)) * size**0.5
        projected = model.per_layer_model_projection(x).unflatten(-1, (-1, size)) * x.shape[-1] ** -0.5
        return ((rows.to(x.device) + model.per_layer_projection_norm(projected).to(x.device)) * 0.5**0.5).unbind(-2)
