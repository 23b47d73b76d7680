"""The cast file: one safetensors file with everything needed to run. docs/format.md specifies it."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from castref_engine.checkpoint.base import Checkpoint, TableSource, Tensor, TextAssets
from castref_engine.checkpoint.formats import FORMATS, Matrix, WeightFormat, weight_format
from castref_engine.checkpoint.plane import PLANE
from castref_engine.checkpoint.tensorfile import Layout, TensorFile, write_tensors
from castref_engine.config import ModelConfig
from castref_engine.errors import CastrefError, check_choice, check_integer

FORMAT_VERSION = 3
_METADATA_KEY = "castref"
_TOKENIZER = "tokenizer"  # a tensor of bytes: megabytes of JSON would slow every reader of the header


def tensor_layouts(checkpoint: Checkpoint, name: str) -> dict[str, Layout]:
    """The arrays that a file holds for a tensor. A matrix may have several, whose names start with its own."""
    if not (spec := checkpoint.config.tensors[name]).is_matrix:
        return {name: Layout(np.dtype(np.float32), spec.shape)}
    return {name + ending: Layout(*type) for ending, type in checkpoint.storage(name).array_types().items()}


def layouts_of(checkpoint: Checkpoint) -> dict[str, Layout]:
    """The `tensor_layouts` of the whole model."""
    return dict(item for name in checkpoint.config.tensors for item in tensor_layouts(checkpoint, name).items())


def stored_arrays(name: str, tensor: Tensor) -> dict[str, np.ndarray]:
    """The arrays that a file holds for a tensor, by their names in `layouts_of`."""
    arrays = tensor.arrays() if isinstance(tensor, Matrix) else {"": tensor}
    return {name + ending: array for ending, array in arrays.items()}


def stored_tensor(checkpoint: Checkpoint, name: str, read: Callable[[str], np.ndarray]) -> Tensor:
    """One of a checkpoint's tensors, from the arrays of `stored_arrays`, which ``read`` gives by name."""
    if not checkpoint.config.tensors[name].is_matrix:
        return read(name)
    storage = checkpoint.storage(name)
    arrays = {ending: read(name + ending) for ending in storage.array_types()}
    try:
        return storage.assemble(arrays.__getitem__)
    except CastrefError as error:
        raise CastrefError(f"{name}: {error}") from None


def stored_bytes(checkpoint: Checkpoint) -> int:
    """The size of the model's tensors, on disk and in memory."""
    return sum(layout.nbytes for layout in layouts_of(checkpoint).values())


def stored_bits(checkpoint: Checkpoint) -> float:
    """The mean bits of a weight of the layers' matrices, with any scales of its group."""
    matrices = [spec for spec in checkpoint.config.tensors.values() if spec.is_matrix and spec.layer is not None]
    stored = sum(tensor_layouts(checkpoint, spec.name)[spec.name].nbytes for spec in matrices)
    return 8 * stored / sum(spec.size for spec in matrices)


def ungraded_bits(checkpoint: Checkpoint) -> int:
    """The bits of the layers' matrices that a graded model reads whole for every token."""
    specs = [spec for spec in checkpoint.config.tensors.values() if spec.is_matrix and spec.layer is not None]
    return sum(8 * tensor_layouts(checkpoint, spec.name)[spec.name].nbytes for spec in specs if not spec.gradable)


def bytes_per_token(checkpoint: Checkpoint, bits: float) -> int:
    """About the bytes that decoding a token takes, if it reads so many bits for each weight of the source's layers."""
    check_integer("the source's weights", checkpoint.source_weights, 1, 1 << 53)  # which a float holds
    return round(bits / 8 * checkpoint.source_weights + end_bytes(checkpoint))


def end_bytes(checkpoint: Checkpoint) -> float:
    """What a token reads outside the layers: the head, or the low-bit one and the rescored rows, and any projection."""
    config, layouts = checkpoint.config, layouts_of(checkpoint)
    head = layouts[config.head_name].nbytes
    projection = layouts["layer_projection"].nbytes if config.layer_embedding_dim else 0
    if config.exact_rows is None:
        return head + projection
    return layouts["rough_head"].nbytes + head * config.exact_rows / config.vocab_size + projection


def write_cast_file(path: Path, checkpoint: Checkpoint, on_written: Callable[[int], object] = lambda size: None) -> int:
    """Write the checkpoint in its format, a tensor at a time. Returns the file's size."""
    text = checkpoint.text
    layouts = layouts_of(checkpoint)
    tokenizer = np.frombuffer((text.tokenizer or "").encode(), np.uint8)
    if text.tokenizer is not None:
        layouts[_TOKENIZER] = Layout(tokenizer.dtype, tokenizer.shape)

    owners = {array: name for name in checkpoint.config.tensors for array in tensor_layouts(checkpoint, name)}
    waiting: dict[str, np.ndarray] = {}  # a matrix's arrays are made together, and written apart

    def produce(name: str) -> np.ndarray:
        if name == _TOKENIZER:
            return tokenizer
        if name not in waiting:
            waiting.update(stored_arrays(owners[name], checkpoint.read(owners[name])))
        on_written(waiting[name].nbytes)
        return waiting.pop(name)

    formats = {name: checkpoint.format_of(name) for name, spec in checkpoint.config.tensors.items() if spec.quantised}
    # A head left out here would be read as int8, even if it was given the file's own format.
    stated = [name for name in formats if name in checkpoint.formats or formats[name] not in (checkpoint.format, PLANE)]
    description = {
        "version": FORMAT_VERSION,
        "config": checkpoint.config.to_dict(),
        "dtype": checkpoint.format.name,
        "formats": {name: formats[name].name for name in stated},
        "chat_template": text.chat_template,
        "special_tokens": dict(text.special_tokens),
        "bos_id": text.bos_id,
        "end_ids": text.end_ids,
        "casting": checkpoint.casting,
    }
    optional = {"named_templates": text.named_templates, "generation": text.generation}
    description |= {key: dict(values) for key, values in optional.items() if values}
    return write_tensors(path, layouts, produce, {_METADATA_KEY: json.dumps(description)})


def is_cast_file(path: Path) -> bool:
    return _METADATA_KEY in TensorFile(path).metadata


def open_cast_file(path: Path) -> Checkpoint:
    file = TensorFile(path)
    if _METADATA_KEY not in file.metadata:
        raise CastrefError(f"{path} is not a cast file; for a Hugging Face checkpoint, give its folder")

    tokenizer = file.read(_TOKENIZER).tobytes() if _TOKENIZER in file.names else None
    try:
        # A source that held its own checkpoint would keep the file open until the next collection of cycles, and
        # Windows neither replaces nor deletes an open file.
        described = _described(json.loads(file.metadata[_METADATA_KEY]), file.read)
        checkpoint = replace(described, source=_source(described, file))
        if tokenizer is not None:
            checkpoint = replace(checkpoint, text=replace(checkpoint.text, tokenizer=tokenizer.decode()))
    except CastrefError as error:
        raise CastrefError(f"{path}: {error}") from None
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise CastrefError(f"{path} has a damaged description ({error!r})") from None

    expected = layouts_of(checkpoint)
    if unknown := sorted(set(file.names) - {*expected, _TOKENIZER}):
        raise CastrefError(f"{path} holds the unknown tensor {unknown[0]}")
    for name, layout in expected.items():
        if (found := file.layout(name)) != layout:
            raise CastrefError(
                f"{path}: {name} is {found.dtype} {found.shape}, but the config needs {layout.dtype} {layout.shape}"
            )
    return checkpoint


def _source(described: Checkpoint, file: TensorFile) -> Callable[[str], Tensor]:
    tensor, table = partial(stored_tensor, described, read=file.read), "layer_embedding"
    if table not in described.config.tensors:
        return tensor
    format, columns = described.format_of(table), described.config.layer_embedding_size
    return TableSource(tensor, lambda ids: Matrix(format, file.read_rows(table, ids), columns))


def _described(description: dict, source: Callable[[str], Tensor]) -> Checkpoint:
    version = description["version"]
    check_integer("the format version", version, 1)
    if version > FORMAT_VERSION:
        raise CastrefError(
            f"this is format version {version}, and this castref reads up to {FORMAT_VERSION}; upgrade it"
        )
    text = TextAssets(
        chat_template=description["chat_template"],
        special_tokens=dict(description["special_tokens"]),
        bos_id=description["bos_id"],
        end_ids=tuple(description["end_ids"]),
        named_templates=dict(description.get("named_templates", {})),
        generation=dict(description.get("generation", {})),
    )
    config, format = ModelConfig.from_dict(description["config"]), weight_format(description["dtype"])
    formats = _formats(description.get("formats")) if version > 1 else {}
    return Checkpoint(config, format, source, text, description["casting"], formats)


def _formats(stated: object) -> dict[str, WeightFormat]:
    if not isinstance(stated, dict):
        raise CastrefError(f"formats must be a JSON object from matrices to their formats; got {stated!r:.80}")
    for name, dtype in stated.items():
        check_choice(f"format for {name:.80}:", dtype, FORMATS)
    return {name: FORMATS[dtype] for name, dtype in stated.items()}
