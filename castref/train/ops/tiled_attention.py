"""The launches of train_attention.cu, which keeps no array of scores. Heads are as `FusedOps._split` gives them."""

import numpy as np

from castref.train.ops.activations import Array
from castref_engine.config import ModelConfig
from castref_gpu.launch import Launch
from castref_gpu.records import Fields
from castref_gpu.runtime import Runtime

_OWN, _THREADS = 64, 128  # a block's positions and threads


def suits(config: ModelConfig) -> bool:
    """Tensor cores take 16 entries at once, and a wider head's sums would not fit the registers."""
    return config.head_dim % 16 == 0 and config.head_dim <= 128 and not config.attention_cap


def forward(runtime: Runtime, q: Array, k: Array, v: Array, window: int) -> tuple[Array, Fields]:
    """The mixed values, and what `backward` needs."""
    xp, length = runtime.xp, k.shape[1]
    saved = {"q": q, "k": k, "v": v, "group": q.shape[1] // length, "length": length, "window": min(window, length)}
    saved |= {"mixed": xp.empty(q.shape, np.float32), "log_totals": xp.empty(q.shape[:2], np.float32)}
    _launch(runtime, "forward", q, saved | dict.fromkeys(("d_mixed", "means", "d_q", "d_k", "d_v")))
    return saved["mixed"], saved


def backward(runtime: Runtime, d_mixed: Array, saved: Fields) -> list[Array]:
    """The gradients for the queries, the keys and the values."""
    gradients = {f"d_{name}": runtime.xp.empty(saved[name].shape, np.float32) for name in "qkv"}
    arguments = {**saved, **gradients, "d_mixed": d_mixed, "means": runtime.xp.empty_like(saved["log_totals"])}
    _launch(runtime, "backward_queries", saved["q"], arguments)
    _launch(runtime, "backward_keys", saved["k"], arguments)
    return list(gradients.values())


def _launch(runtime: Runtime, name: str, owners: Array, arguments: Fields) -> None:
    (stacks, rows, width), length = owners.shape, arguments["length"]
    blocks = stacks * rows // length * -(-length // _OWN)
    runtime.launch(Launch(f"train_attention.{name}", 16, blocks, _THREADS, arguments, defines=(("WIDTH", width),)))
