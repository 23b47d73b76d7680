"""Writes a castref checkpoint as GGUF files, so that llama.cpp runs the same weights."""

import ctypes
import json
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.formats import BF16

TYPES = {"bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}


def gguf_file(checkpoint: Checkpoint, stem: Path, dtype: str) -> Path:
    """The file for the counterpart of one of castref's formats; made if it is not there yet."""
    path = stem.with_name(f"{stem.name}-{TYPES[dtype]}.gguf")
    if not path.exists():
        partial = path.with_suffix(".partial")
        if dtype == "bf16":
            _write_bf16(checkpoint, partial)
        else:
            options = llama_cpp.llama_model_quantize_default_params()
            options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{TYPES[dtype]}")
            # By default the head's type depends on the model's width; 8 bits is what castref keeps.
            options.output_tensor_type = options.token_embedding_type = llama_cpp.GGML_TYPE_Q8_0
            source = gguf_file(checkpoint, stem, "bf16")
            if llama_cpp.llama_model_quantize(bytes(source), bytes(partial), ctypes.byref(options)):
                raise RuntimeError(f"llama.cpp could not quantise {source}")
        partial.replace(path)
    return path


def weight_bytes(path: Path) -> int:
    return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)


def _write_bf16(checkpoint: Checkpoint, path: Path) -> None:
    config = checkpoint.config
    if config.activation != "silu" or config.rope_scaling or not config.tied_embeddings:
        raise ValueError("only a plain SmolLM2-like model can be written as GGUF here")
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    writer.add_context_length(config.max_context)
    writer.add_embedding_length(config.d_model)
    writer.add_block_count(config.n_layers)
    writer.add_feed_forward_length(config.d_ff)
    writer.add_head_count(config.n_heads)
    writer.add_head_count_kv(config.n_kv_heads)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    tokenizer = json.loads(checkpoint.text.tokenizer)["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(tokenizer["vocab"], key=tokenizer["vocab"].get))
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["merges"]])

    def add(name: str, values: np.ndarray) -> None:
        if values.ndim == 1:
            writer.add_tensor(f"{name}.weight", values)
        else:
            writer.add_tensor(
                f"{name}.weight", BF16.encode(values).view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16
            )

    def interleaved(rows: np.ndarray) -> np.ndarray:
        """llama.cpp rotates neighbouring entries of a head, where castref rotates its two halves."""
        return rows.reshape(-1, 2, config.head_dim // 2, config.d_model).swapaxes(1, 2).reshape(rows.shape)

    add("token_embd", checkpoint.read_float("embedding"))
    add("output_norm", checkpoint.read_float("final_norm"))
    for layer in range(config.n_layers):
        ours = {name: checkpoint.read_float(f"layers.{layer}.{name}") for name in config.layer_shapes()}
        q, k, v = np.split(ours["qkv"], np.cumsum([config.n_heads, config.n_kv_heads]) * config.head_dim)
        theirs = {"attn_q": interleaved(q), "attn_k": interleaved(k), "attn_v": v, "attn_output": ours["attention_out"]}
        theirs |= {"attn_norm": ours["attention_norm"], "ffn_norm": ours["ffn_norm"]}
        theirs |= {"ffn_gate": ours["gate"], "ffn_up": ours["up"], "ffn_down": ours["down"].T}
        for name, values in theirs.items():
            add(f"blk.{layer}.{name}", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
