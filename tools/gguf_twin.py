"""Writes a castref checkpoint as a GGUF file and reads one back, so that both engines can run the same weights."""

import json
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np

from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.formats import BF16, F32
from castref_engine.config import ModelConfig
from castref_engine.errors import CastrefError

# castref's name of each tensor that GGUF stores in the same shape and order, and GGUF's.
_OUTSIDE_LAYERS = {"embedding": "token_embd", "final_norm": "output_norm"}
_IN_LAYERS = {
    "attention_norm": "attn_norm",
    "attention_out": "attn_output",
    "ffn_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
}


def write_twin(checkpoint: Checkpoint, path: Path) -> None:
    """Write the model in BF16, with its tokenizer."""
    config = checkpoint.config
    parts = {spec.part for spec in config.tensors.values()}
    plain = parts == {*_OUTSIDE_LAYERS, *_IN_LAYERS, "qkv", "down", "threshold"}
    plain &= config.activation == "silu" and not config.rope_scaling and checkpoint.text.tokenizer is not None
    if not plain or config.unrotated_layers not in ((), tuple(range(3, config.n_layers, 4))):
        raise CastrefError("only SmolLM2, SmolLM3 and models like them can be written as GGUF here; give such a one")
    architecture, splitter = ("smollm3", "smaug-bpe") if config.unrotated_layers else ("llama", "smollm")
    writer = gguf.GGUFWriter(path, architecture, use_temp_file=True)
    writer.add_tokenizer_pre(splitter)
    writer.add_context_length(config.max_context)
    writer.add_embedding_length(config.d_model)
    writer.add_block_count(config.n_layers)
    writer.add_feed_forward_length(config.d_ff)
    writer.add_head_count(config.n_heads)
    writer.add_head_count_kv(config.n_kv_heads)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    _add_tokenizer(writer, checkpoint)

    def add(name: str, values: np.ndarray) -> None:
        if values.ndim == 1:
            writer.add_tensor(f"{name}.weight", values)
        else:
            writer.add_tensor(
                f"{name}.weight", BF16.encode(values).view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16
            )

    for ours, theirs in _OUTSIDE_LAYERS.items():
        add(theirs, checkpoint.read_float(ours))
    edges = np.cumsum([config.n_heads, config.n_kv_heads]) * config.head_dim
    for layer in range(config.n_layers):
        q, k, v = np.split(checkpoint.read_float(f"layers.{layer}.qkv"), edges)
        add(f"blk.{layer}.attn_q", _interleaved(q, config))
        add(f"blk.{layer}.attn_k", _interleaved(k, config))
        add(f"blk.{layer}.attn_v", v)
        add(f"blk.{layer}.ffn_down", checkpoint.read_float(f"layers.{layer}.down").T)
        for ours, theirs in _IN_LAYERS.items():
            add(f"blk.{layer}.{theirs}", checkpoint.read_float(f"layers.{layer}.{ours}"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_twin(original: Checkpoint, path: Path) -> Checkpoint:
    """The original with the weights of a GGUF file of it, exactly, in f32."""
    config, tensors = original.config, {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}

    def source(name: str) -> np.ndarray:
        spec = config.tensors[name]

        def theirs(part: str) -> np.ndarray:
            tensor = tensors[f"{part}.weight" if spec.layer is None else f"blk.{spec.layer}.{part}.weight"]
            return np.asarray(gguf.dequantize(tensor.data, tensor.tensor_type))

        if spec.part == "threshold":
            return original.read_float(name)
        if spec.part == "qkv":
            q, k = (_in_halves(theirs(part), config) for part in ("attn_q", "attn_k"))
            return np.concatenate([q, k, theirs("attn_v")])
        if spec.part == "down":
            return np.ascontiguousarray(theirs("ffn_down").T)
        return theirs((_OUTSIDE_LAYERS | _IN_LAYERS)[spec.part])

    return replace(original.in_format(F32), source=source)


def weight_bytes(path: Path) -> int:
    """The bytes of the file's tensors. A token reads them all, since the head is the embedding."""
    return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)


def _add_tokenizer(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    tokenizer = json.loads(checkpoint.text.tokenizer or "")
    vocabulary = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    merges = tokenizer["model"]["merges"]
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_add_bos_token(False)


def _interleaved(rows: np.ndarray, config: ModelConfig) -> np.ndarray:
    """llama.cpp rotates neighbouring entries of a head, where castref rotates its two halves."""
    return rows.reshape(-1, 2, config.head_dim // 2, config.d_model).swapaxes(1, 2).reshape(rows.shape)


def _in_halves(rows: np.ndarray, config: ModelConfig) -> np.ndarray:
    """The inverse of `_interleaved`."""
    return rows.reshape(-1, config.head_dim // 2, 2, config.d_model).swapaxes(1, 2).reshape(rows.shape)
