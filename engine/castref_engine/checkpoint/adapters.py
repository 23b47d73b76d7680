"""Merges a LoRA adapter, as PEFT saves one, into the weights of its base model."""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np

from castref_engine.checkpoint.adapterconfig import MERGE, AdapterConfig
from castref_engine.checkpoint.formats import as_float32
from castref_engine.checkpoint.hfweights import Stored, no_weights, unfused
from castref_engine.checkpoint.tensorfile import Layout, TensorFile
from castref_engine.checkpoint.tensornames import EMBEDDING, HEAD, LAYER_EMBEDDING, POSITIONS, TensorNames
from castref_engine.errors import CastrefError

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_TOKENS = "token_adapter.trainable_tokens_delta"
_CHANGE = re.compile(rf"(.+?)\.(lora_[\w.]+|{re.escape(_TOKENS)})")  # a module, and a part of its change
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save|original_module)(?=\.)")
_OTHER_BASE = "the adapter was made for another model; correct base_model_name_or_path"


def with_adapter(
    weights: dict[str, Stored], adapter: AdapterConfig, names: TensorNames, tied: bool
) -> dict[str, Stored]:
    """The weights after the adapter. If it changes only one side of a tie, they have a head of their own."""
    path = adapter.path.with_name(ADAPTER_WEIGHTS)
    if not path.is_file():
        raise CastrefError(no_weights(str(path.parent), [file.name for file in path.parent.iterdir()]))
    file, weights = TensorFile(path), dict(weights)
    if not file.names:
        raise CastrefError(f"{path} holds no tensors; save the adapter again, with its weights gathered on one process")
    if tied:
        weights[HEAD] = weights[EMBEDDING]
    changes: dict[str, dict[str, Stored]] = defaultdict(dict)  # by module
    for name in file.names:
        plain = name.removeprefix(_PREFIX)
        if names.is_unused(plain):
            continue
        if change := _CHANGE.fullmatch(plain):
            changes[change[1]][change[2]] = Stored.of(file, name)
            continue
        # A whole tensor: the adapter's own copy of a module, or else the base's, which a tie shares.
        own = _WRAPPERS.sub("", plain)
        for usual, stored in unfused(file, name, names.usual_name(own), names).items():
            _base(weights, usual, path)
            if (adapter.copies(usual) or adapter.copies(own)) and ".original_module." not in plain:
                weights[usual] = stored
            else:
                sides = (EMBEDDING, HEAD) if tied and usual in (EMBEDDING, HEAD) else (usual,)
                weights |= {side: stored for side in sides if not adapter.copies(side)}
    for module, parts in changes.items():
        name = names.usual_name(f"{module}.weight")
        if _TOKENS in parts:
            changed = _with_rows(_base(weights, name, path), parts.pop(_TOKENS), adapter.token_ids(module), module)
            weights |= {side: changed for side in (name, EMBEDDING, HEAD) if weights.get(side) is weights[name]}
        if parts:
            weights |= _with_lora(weights, name, parts, adapter, module)
    return weights


def _base(weights: dict[str, Stored], name: str, path: Path) -> Stored:
    if name not in weights:
        raise CastrefError(f"{path} changes {name}, which its base lacks: {_OTHER_BASE}")
    return weights[name]


def _computed(like: Stored, read: Callable[[], np.ndarray]) -> Stored:
    """In float32, because rounding to bf16 would erase the smaller changes."""
    return Stored(like.path, Layout(np.dtype(np.float32), like.layout.shape), read)


def _check_shape(stored: Stored, name: str, shape: tuple[int, ...]) -> None:
    if stored.layout.shape != shape or stored.layout.dtype == np.uint8:
        found = f"{stored.layout.dtype} {stored.layout.shape}"
        raise CastrefError(f"{stored.path}: {name} is {found}, not floats {shape}: {_OTHER_BASE}, or the rank")


def _with_rows(base: Stored, rows: Stored, ids: list[int], module: str) -> Stored:
    _check_shape(rows, f"{module}.{_TOKENS}", (len(ids), base.layout.shape[-1]))
    if max(ids, default=0) >= base.layout.shape[0]:
        raise CastrefError(f"{rows.path} has a row for token {max(ids)}, which its base lacks: {_OTHER_BASE}")

    def read() -> np.ndarray:
        values = as_float32(base.read())
        values[ids] = as_float32(rows.read())
        return values

    return _computed(base, read)


def _with_lora(
    weights: dict[str, Stored], name: str, parts: dict[str, Stored], adapter: AdapterConfig, module: str
) -> dict[str, Stored]:
    """The matrix W + scale * B A, and its bias if that changes too. DoRA then gives each output a new length."""
    path = next(iter(parts.values())).path
    base, (rank, scale) = _base(weights, name, path), adapter.rank_and_scale(module)
    by_input = name in (EMBEDDING, LAYER_EMBEDDING, POSITIONS)  # which have a row for each input
    if len(base.layout.shape) != 2:
        raise CastrefError(f"{path}: LoRA on {module}, which is no linear layer, is not supported; {MERGE}")
    outputs, inputs = base.layout.shape[::-1] if by_input else base.layout.shape
    a, b = ("lora_embedding_A", "lora_embedding_B") if by_input else ("lora_A.weight", "lora_B.weight")
    shapes: dict[str, tuple[int, ...]] = {a: (rank, inputs), b: (outputs, rank)}
    if adapter.values.get("use_dora"):
        shapes["lora_magnitude_vector"] = (outputs,)
    if adapter.values.get("lora_bias"):
        shapes["lora_B.bias"] = (outputs,)
    if parts.keys() != shapes.keys():
        found, expected = ", ".join(sorted(parts)), ", ".join(sorted(shapes))
        raise CastrefError(f"{path} has {found} for {module}, but its config needs {expected}; save the adapter again")
    for part, shape in shapes.items():
        _check_shape(parts[part], f"{module}.{part}", shape)

    def floats(part: str) -> np.ndarray:
        return as_float32(parts[part].read())

    def read() -> np.ndarray:
        values = as_float32(base.read())
        matrix = values.T if by_input else values  # (outputs, inputs)
        matrix += (scale * floats(b)) @ floats(a)
        if "lora_magnitude_vector" in parts:
            matrix *= (floats("lora_magnitude_vector") / np.linalg.norm(matrix, axis=1))[:, None]
        return values

    merged = {name: _computed(base, read)}
    if "lora_B.bias" in parts:
        if (bias := weights.get(bias_name := name.removesuffix("weight") + "bias")) is None:
            raise CastrefError(f"{path}: lora_bias adds a bias to {module}, which has none; train without it")
        merged[bias_name] = _computed(bias, lambda: as_float32(bias.read()) + scale * floats("lora_B.bias"))
    return merged
