"""The embeddings that some models have for each layer, and the block that reads one, forward and backward.

The names are those of `castref.train.network.layers`, and P is the size of such an embedding.
"""

from typing import NamedTuple

import numpy as np

from castref.train.network import norms
from castref.train.network.carried import Carried
from castref.train.network.linear import LayerHooks, Linear, Weights
from castref.train.ops.activations import Array, activate, slope
from castref.train.ops.plain import Ops
from castref_engine.config import ModelConfig


def _name(layer: int) -> str:
    return f"embedding {layer}"


def _projected(ops: Ops, config: ModelConfig, w: Weights, x: Array) -> Array:
    return ops.matmul(ops.operand(x), w["layer_projection"].T) * config.d_model**-0.5


def embed(ops: Ops, config: ModelConfig, w: Weights, ids: Array, x: Array) -> Carried:
    """Each layer's (N, P) embeddings, from the tokens and the residual stream that they start with."""
    if not (size := config.layer_embedding_dim):
        return {}
    normed = norms.rms_norm(ops, w, "layer_projection_norm", _projected(ops, config, w, x), config.norm_eps)
    joined = (ops.wide(w["layer_embedding"][ids]) * size**0.5 + normed) * 0.5**0.5
    return {_name(layer): joined[:, size * place :][:, :size] for place, layer in enumerate(config.embedded_layers)}


def embed_backward(
    ops: Ops, config: ModelConfig, w: Weights, d_w: Weights, ids: Array, x: Array, d_x: Array, d_carried: Carried
) -> None:
    """Adds to ``d_x``."""
    if not (size := config.layer_embedding_dim):
        return
    d_joined = np.concatenate([d_carried.pop(_name(layer)) for layer in config.embedded_layers], axis=1) * 0.5**0.5
    projected = _projected(ops, config, w, x)
    d_projected = norms.rms_norm_backward(ops, w, d_w, "layer_projection_norm", d_joined, projected, config.norm_eps)
    d_product = ops.operand(d_projected * config.d_model**-0.5)
    ops.matmul(d_product, w["layer_projection"], d_x)
    if "layer_embedding" in d_w:
        ops.matmul(d_product.T, ops.operand(x), d_w["layer_projection"])
        ops.xp.add.at(d_w["layer_embedding"], ids, d_joined * size**0.5)


class EmbeddingPass(NamedTuple):
    linear: Linear
    gates: Array  # (N, P) before their GELU
    embeddings: Array  # (N, P)
    y: Array  # (N, D) the block's last product


def forward(
    ops: Ops, config: ModelConfig, w: Weights, x: Array, hooks: LayerHooks, carried: Carried
) -> tuple[Array, EmbeddingPass]:
    linear, embeddings = Linear(ops, hooks), carried.pop(_name(hooks.layer))
    gates = linear.forward(w, "embedding_gate", x)
    y = linear.forward(w, "embedding_out", activate("gelu_tanh", gates) * embeddings)
    return norms.add_residual(ops, config, w, "embedding_output_norm", x, y), EmbeddingPass(
        linear, gates, embeddings, y
    )


def backward(
    ops: Ops, config: ModelConfig, w: Weights, d_w: Weights, saved: EmbeddingPass, d_x: Array, d_carried: Carried
) -> None:
    """Turns ``d_x`` from the gradient for the block's output into that for its input, in place."""
    linear, gates, embeddings, y = saved
    d_y = norms.add_residual_backward(ops, config, w, d_w, "embedding_output_norm", y, d_x)
    d_gated = linear.backward(w, d_w, "embedding_out", d_y)
    d_carried[_name(linear.hooks.layer)] = d_gated * activate("gelu_tanh", gates)
    d_x += linear.backward(w, d_w, "embedding_gate", d_gated * embeddings * slope("gelu_tanh", gates))
