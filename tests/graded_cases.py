"""The properties of a graded decoder, whichever device it runs on."""

from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

import decoder_cases
import tiny
from castref import ffn, testing
from castref_engine.checkpoint.formats import F32
from castref_engine.checkpoint.graded import GradedWeights
from castref_engine.features import Experts

SITES = {
    "qkv": "attention_input",
    "attention_out": "attention_output",
    "gate": "gate_input",
    "up": "activation",
    "down": "product",
}
# Rotations with odd factors of 3, 5 and 7, and rows of more than one vector of each plane.
WIDTHS = testing.sizes(150) | st.sampled_from([192, 257, 320, 448, 512, 531])


def changed(checkpoint, change):
    """With ``change(name, matrix)`` in place of each graded matrix."""
    tensors = {name: checkpoint.source(name) for name in checkpoint.config.tensors}
    own = {name: change(name, each) for name, each in tensors.items() if isinstance(each, GradedWeights)}
    return replace(checkpoint, source=(tensors | own).get)


def without_probes(checkpoint):
    """Every token but the first then has exactly the stored thresholds."""
    checkpoint = replace(checkpoint, config=replace(checkpoint.config, depth_scale=1.0))
    return changed(checkpoint, lambda name, matrix: replace(matrix, probe=np.zeros_like(matrix.probe)))


def run(decoder, ids, dense=False):
    sequence = decoder.new_sequence(dense=dense)
    return np.concatenate(list(decoder.score(sequence, ids))), sequence


def trace_of(open_decoder, checkpoint, ids):
    decoder = open_decoder(checkpoint, trace=True)
    run(decoder, ids)
    return decoder_cases.take_trace(decoder)


@st.composite
def configs(draw, widths=WIDTHS, activations=ffn.ACTIVATIONS):
    """Of one layer."""
    kind, units = draw(st.sampled_from(["standard", "lopa", "experts", "two-matrix"])), draw(widths)
    changes = {"activation": draw(st.sampled_from(activations)), "ffn_bias": draw(st.booleans())}
    if kind == "experts":
        count, scores = draw(st.integers(1, 3)), draw(st.sampled_from(["softmax", "rs+"]))
        changes["experts"], units = Experts(count, draw(st.integers(1, count)), False, scores), count * units
    elif kind == "two-matrix":
        changes["gated"] = False
    else:
        changes["up_activation"] = draw(st.sampled_from([None, "rs+", "gelu"]))
        changes["gate_rank"] = draw(st.integers(8, 70)) if kind == "lopa" else None
    changes["exact_rows"] = draw(st.sampled_from([None, 9]))
    return tiny.config(d_model=draw(widths), d_ff=units, n_layers=1, thinned=draw(st.booleans()), **changes)


def check_ties_do_not_exceed(open_decoder, part):
    checkpoint, ids = without_probes(tiny.graded_checkpoint(tiny.config(n_layers=1, activation="silu"))), [5, 6]
    sizes = np.abs(trace_of(open_decoder, checkpoint, ids)[f"layers.0.{SITES[part]}"][1])
    depths = np.arange(len(sizes)) % 4 * (sizes > 0)
    thresholds = np.where(np.arange(3)[:, None] < depths, np.nextafter(sizes, np.float32(0)), sizes)
    tied = changed(checkpoint, lambda name, own: replace(own, thresholds=thresholds) if name.endswith(part) else own)
    assert trace_of(open_decoder, tied, ids)[f"layers.0.{part}_depths"][1].tolist() == depths.tolist()


def check_nan_stays_in_its_sequence(open_decoder, config, position):
    checkpoint = tiny.graded_checkpoint(replace(config, tied_embeddings=False))
    embedding = checkpoint.read_float("embedding")
    embedding[0, 3] = np.nan
    formats = {"embedding": F32}
    source = checkpoint.source
    checkpoint = replace(
        checkpoint, source=lambda own: embedding if own == "embedding" else source(own), formats=formats
    )
    decoder, before = open_decoder(checkpoint), [7] * position
    sequences = [run(decoder, before)[1] if before else decoder.new_sequence() for _ in range(3)]
    first, broken, last = decoder.decode(sequences, [1, 0, 2])
    assert np.isnan(broken).all()
    assert np.array_equal(first, run(decoder, [*before, 1])[0][-1])
    assert np.array_equal(last, run(decoder, [*before, 2])[0][-1])
