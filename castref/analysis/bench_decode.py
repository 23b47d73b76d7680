"""`bench decode`: a whole model's prefill and decode, with the bytes that they read."""

import time
from statistics import median
from typing import Any

import numpy as np

from castref.analysis import synthetic as shapes
from castref.devices import open_bandwidth
from castref.model import Model, load
from castref.mpi import world_of
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.formats import weight_format
from castref_engine.checkpoint.sources import Source
from castref_engine.config import SPARSE_ACTIVATIONS
from castref_engine.errors import CastrefError, check_choice, check_integer, check_number
from castref_engine.sampling import Sampling

# Which units are live depends on the text, so a real model is timed on prose and not on random tokens.
_PROSE = """The river rises among low hills and runs east for about two hundred kilometres before it meets the sea.
For most of its history the valley was farmed by small households, who grew barley on the terraces and kept sheep on
the slopes above. A bridge was built at the lowest ford in the twelfth century, and a market town grew up beside it.
When coal was found nearby, a canal and later a railway carried it to the coast, and the population tripled within
forty years. The mines have since closed. Today the largest employers are a hospital, a college and a firm that
makes pumps. Scientists who study the estuary report that the water is cleaner than at any time since records began,
although salmon have been slow to return. Floods remain a danger: after heavy rain in the autumn, the level can climb
three metres in a single night. The council has argued for a decade about whether to raise the walls or to let the
meadows upstream take the water, as they once did. "Nobody wants to pay for it," one resident said, "until the
morning after." Visitors usually come for the castle, the Saturday market and the long walk to the waterfall. """
_GREEDY = Sampling(temperature=0)
_SYNTHETIC_BITS = 2.8


class DecodeTimer:
    """Times one model on fixed text. Each pass of decode ends with ``context`` tokens in every sequence."""

    def __init__(self, model: Model, context: int, steps: int, batch: int = 1, text: list[int] | None = None) -> None:
        self._decoder, self.steps, self._start = model.decoder, steps, context - steps
        if text is not None:
            self._text = np.array(text)
        elif model.has_tokenizer:
            self._text = np.array(model.tokenizer.encode_text([_PROSE])[0])
        else:
            self._text = np.random.default_rng(0).integers(model.config.vocab_size, size=4099)
        self.tokens = np.stack([self.text(context, 37 * member) for member in range(batch)])
        self.sequences = [self._decoder.new_sequence() for _ in range(batch)]
        for sequence, tokens in zip(self.sequences, self.tokens, strict=True):
            self._decoder.prefill(sequence, tokens[: self._start])

    def text(self, length: int, offset: int = 0) -> np.ndarray:
        return np.take(self._text, np.arange(offset, offset + length), mode="wrap")

    def prefill(self, length: int, dense: bool) -> float:
        """Tokens a second."""
        sequence, tokens, started = self._decoder.new_sequence(dense=dense), self.text(length), time.perf_counter()
        self._decoder.prefill(sequence, tokens)
        return length / (time.perf_counter() - started)

    def decode(self, dense: bool) -> float:
        """Tokens a second, over the whole batch."""
        for sequence in self.sequences:
            sequence.truncate(self._start)
            sequence.dense = dense
        started = time.perf_counter()
        for tokens in self.tokens[:, self._start :].T:
            if len(tokens) == 1:
                self._decoder.sample(self.sequences[0], tokens[0], _GREEDY, 0.0)
            else:
                self._decoder.decode(self.sequences, tokens)
        return self.steps * len(self.sequences) / (time.perf_counter() - started)

    def bytes_per_token(self) -> float:
        """Of weights and KV cache in the last pass. A batch reads its weights once, but each its own cache."""
        batch = len(self.sequences)
        varying = sum(sequence.varying_bytes for sequence in self.sequences) / (batch * self.steps)
        cache = self._decoder.context_bytes(self._start + (self.steps + 1) / 2)
        return self._decoder.fixed_bytes / self._decoder.shared_by(batch) + varying + cache


def bench_decode(
    model: Source | None = None,
    *,
    synthetic: str | None = None,
    context: int = 64,
    prefill: int = 256,
    batch: int = 1,
    steps: int = 16,
    rounds: int = 5,
    device: str = "auto",
    threads: int | None = None,
    comm: Any = None,
    kv_dtype: str = "auto",
    bits: float | None = None,
    **shape: Any,
) -> dict[str, Any]:
    """Time a model, or ``synthetic`` weights of a named shape with ``gate``, ``rank``, ``dtype`` and ``sparsity``.

    With ``read`` in place of ``sparsity``, the synthetic model is sparsified to that density as a light cast is. With a
    ``sparsity`` of 0 it is no cast. With the ``dtype`` "graded" it reads about ``bits``, by default 2.8.

    Speeds are medians over ``rounds``. A model that can skip also runs dense, unless it is graded: its dense pass is
    no fair baseline, so compare it with a file of another format.
    """
    check_integer("context", context, 2)
    for name, value in {"prefill": prefill, "steps": steps, "rounds": rounds}.items():
        check_integer(name, value, 1)
    check_integer("batch", batch, 1, 1024)
    if (model is None) == (synthetic is None) or (model is not None and shape):
        raise CastrefError("give either a model, or a synthetic shape with its gate, rank, dtype, sparsity or read")
    if model is None:
        loaded = Model(_synthetic(str(synthetic), bits, **shape), device, threads, None, world_of(comm), kv_dtype)
    else:
        loaded = load(model, device, threads, comm=comm, kv_dtype=kv_dtype, bits=bits)
    decoder = loaded.decoder
    check_integer("context", context, 2, decoder.context)
    timer, prefill = DecodeTimer(loaded, context, min(steps, context - 1), batch), min(prefill, decoder.context)
    read_memory = open_bandwidth(decoder.device, getattr(decoder, "threads", None))
    can_skip = loaded.config.thinned or loaded.config.activation in SPARSE_ACTIVATIONS
    modes = {"dense_": True, "": False} if can_skip and not loaded.config.graded else {"": False}

    samples: dict[str, list[float]] = {}
    for _ in range(rounds):
        measured = {"peak_gb_per_s": read_memory() / 1e9}
        for prefix, dense in modes.items():
            measured[f"{prefix}prefill_tokens_per_s"] = timer.prefill(prefill, dense)
        for prefix, dense in modes.items():
            measured[f"{prefix}decode_tokens_per_s"] = timer.decode(dense)
            measured[f"{prefix}bytes_per_token"] = timer.bytes_per_token()
        for key, sample in measured.items():
            samples.setdefault(key, []).append(sample)
    result: dict[str, Any] = {key: median(values) for key, values in samples.items()}
    for prefix in modes:
        rate = result[f"{prefix}decode_tokens_per_s"] * result[f"{prefix}bytes_per_token"] / 1e9
        result |= {f"{prefix}gb_per_s": rate, f"{prefix}bandwidth_share": rate / result["peak_gb_per_s"]}
    if len(modes) > 1:
        # Neighbouring passes share their noise, so ratios are taken before the median.
        result["speedup"] = median(
            np.divide(samples["decode_tokens_per_s"], samples["dense_decode_tokens_per_s"]).tolist()
        )
        result["byte_limit"] = result["dense_bytes_per_token"] / result["bytes_per_token"]

    decoder.stage_seconds = {}  # a pass of its own, since timing each stage slows it a little
    timer.decode(False)
    return result | {
        "stage_ms": {stage: 1e3 * spent / timer.steps for stage, spent in decoder.stage_seconds.items()},
        "sparsity": sum(sequence.sparsity for sequence in timer.sequences) / batch,
        "read": sum(sequence.read for sequence in timer.sequences) / batch,
        "bits": sum(sequence.bits for sequence in timer.sequences) / batch,
        "weights": "synthetic" if model is None else str(model),
        "dtype": loaded.dtype,
        "kv_dtype": kv_dtype,
        "context": context,
        "prefill": prefill,
        "batch": batch,
        "device": decoder.device,
        "hardware": decoder.description,
    }


def _synthetic(
    name: str,
    bits: float | None,
    gate: str = "standard",
    rank: int | None = None,
    dtype: str = "bf16",
    sparsity: float | None = None,
    read: float | None = None,
) -> Checkpoint:
    check_choice("synthetic shape", name, shapes.SHAPES)
    if dtype == "graded":
        if (gate, rank, sparsity, read) != ("standard", None, None, None):
            raise CastrefError("a synthetic graded model takes only bits; leave out gate, rank, sparsity and read")
        return shapes.graded_checkpoint(shapes.SHAPES[name], _SYNTHETIC_BITS if bits is None else bits)
    if bits is not None:
        raise CastrefError("only graded weights take --bits; add --dtype graded, or leave it out")
    if read is not None:
        if (gate, rank, sparsity) != ("standard", None, None):
            raise CastrefError("a synthetic model with a read has a standard gate; leave out gate, rank and sparsity")
        return shapes.light_checkpoint(shapes.SHAPES[name], weight_format(dtype), read)
    if (gate, rank, sparsity) == ("standard", None, 0):
        return shapes.checkpoint(shapes.SHAPES[name], weight_format(dtype), 0)
    sparsity = 0.9 if sparsity is None else sparsity
    check_number("a synthetic cast's sparsity", sparsity, 0.5, 1)
    config = shapes.with_gate(shapes.SHAPES[name], gate, rank, None)
    return shapes.checkpoint(config, weight_format(dtype), sparsity)
