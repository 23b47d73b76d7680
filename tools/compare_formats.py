"""Times a graded file on the CPU, in turns with a dense int4 model of its shape. Prints a JSON line for each setting.

    python tools/compare_formats.py cast.safetensors --bits 2.3 2.75

The int4 model is laid out as `castref cast --dtype int4` would write it, with a low-bit head. It has random weights,
since it reads them all. Both take the built-in held-out text. A ratio is the median over the rounds.
"""

import argparse
import json
import time
from dataclasses import replace
from functools import cache

import numpy as np

from castref.analysis import synthetic
from castref.data.builtin import BuiltinText
from castref.dial import at_bits
from castref.text.tokenizer import Tokenizer
from castref.train.recipes import LightRecipe
from castref_engine.checkpoint.formats import INT4
from castref_engine.checkpoint.sources import open_checkpoint
from castref_engine.cpu.decoder import CpuDecoder

PROMPT, STEPS = 128, 16


def rates(decoder: CpuDecoder, tokens: np.ndarray) -> tuple[float, float, float]:
    """The tokens a second of prefill and of decode, and the bits that were read."""
    sequence, started = decoder.new_sequence(), time.perf_counter()
    decoder.prefill(sequence, tokens[:PROMPT])
    prefilled = time.perf_counter()
    for token in tokens[PROMPT:-1]:
        decoder.decode([sequence], [token])
    return PROMPT / (prefilled - started), STEPS / (time.perf_counter() - prefilled), sequence.bits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--bits", nargs="+", type=float, default=[None], help="by default the file's own setting")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    graded = open_checkpoint(arguments.model)
    graded = replace(graded, source=cache(graded.source))
    shape = replace(graded.config, depth_scale=None, thinned=False, first_unthinned=False)
    shape = replace(shape, exact_rows=shape.exact_rows and LightRecipe.exact_rows, activation="silu")
    dense = CpuDecoder(synthetic.checkpoint(shape, INT4, sparsity=0.0), arguments.threads)
    texts = BuiltinText(Tokenizer(graded.text, shape.vocab_size), PROMPT + STEPS, held_out=8).held_out()
    for bits in arguments.bits:
        decoders = CpuDecoder(at_bits(graded, bits), arguments.threads), dense
        ours, theirs = np.array([[rates(decoder, text) for decoder in decoders] for text in texts]).swapaxes(0, 1)
        record = {"setting": bits, "bits": ours[:, 2].mean().round(2), "hardware": dense.description}
        for column, name in enumerate(("prefill", "decode")):
            ratios = np.quantile(ours[:, column] / theirs[:, column], [0.25, 0.5, 0.75]).round(2).tolist()
            medians = (np.median(each[:, column]).round(1) for each in (ours, theirs))
            record[name] = dict(zip(("graded", "int4"), medians, strict=True)) | {"ratio_quartiles": ratios}
        print(json.dumps(record), flush=True)


if __name__ == "__main__":
    main()
