"""What the tests of casts share."""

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


def fail_at_call(patch, owner, method, number, action=None):
    """Before that call of a method, do the action, which by default is Ctrl-C. Returns the list of its calls."""
    original, calls = getattr(owner, method), []

    def counted(*arguments):
        calls.append(arguments)
        if len(calls) == number:
            (action or fail_with(KeyboardInterrupt))()
        return original(*arguments)

    patch.setattr(owner, method, counted)
    return calls
