"""What the tests of light and deep casts share."""

import numpy as np

import tiny
from castref_engine.checkpoint.base import Checkpoint, TextAssets, from_arrays
from castref_engine.checkpoint.castfile import write_cast_file
from castref_engine.checkpoint.formats import F32

IDS = np.random.default_rng(0).integers(258, size=40)


def model_file(path, **changes):
    config = tiny.config(**{"vocab_size": 258, "activation": "silu"} | changes)
    text = TextAssets(tiny.byte_tokenizer().to_str(), bos_id=256, end_ids=(257,))
    write_cast_file(path, Checkpoint(config, F32, from_arrays(tiny.arrays(config)), text))
    return path


def fail_with(error):
    def failing(*_):
        raise error

    return failing
