"""Writes the test fixtures of the current format version. A fixture is made once, and never again.

PYTHONPATH=tests python tools/make_fixture.py

Those that exist are left alone: they are the evidence that files from an earlier release still open, and give the
same logits. tests/fixtures/version1 was written by the code of commit 842a4d8, on a processor with AVX2.
"""

import functools
import json
import tempfile
from contextlib import chdir, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

import castref
import tiny
from castref import reference
from castref.text.tokenizer import Tokenizer
from castref_engine.checkpoint.base import Checkpoint, TextAssets, from_arrays
from castref_engine.checkpoint.castfile import FORMAT_VERSION, write_cast_file
from castref_engine.checkpoint.formats import FORMATS
from castref_engine.config import Experts, RopeScaling

FOLDER = Path(__file__).resolve().parent.parent / f"tests/fixtures/version{FORMAT_VERSION}"
TOKENS = [3, 41, 59, 26, 5, 35, 8, 66, 0, 32, 38]
TEXT = TextAssets(tiny.byte_tokenizer().to_str(), tiny.TEMPLATE, {"bos_token": "<s>", "eos_token": "</s>"}, 256, (257,))

# A row of 37 weights is one whole group of 32 and a part of another.
ODD = tiny.config(d_model=37, d_ff=45, n_heads=4, head_dim=6)
# A tokenizer needs 258 rows of embeddings, so the models that have one are narrower.
NARROW = tiny.config(vocab_size=259, d_model=13, d_ff=27, n_heads=2, n_kv_heads=1, head_dim=6)
CAST_FILES = {
    "f32": ("f32", replace(ODD, qkv_bias=True, attention_out_bias=True, qk_norm=True, windows=(5, None))),
    "bf16": ("bf16", replace(ODD, rope_scaling=RopeScaling("llama3", 8.0, 16))),
    "int8": ("int8", replace(ODD, activation="relu", rope_scaling=RopeScaling("yarn", 4.0, 64, 1.0, 32.0, 1.1))),
    "int4": ("int4", replace(ODD, tied_embeddings=False)),
    "lopa": ("int8", replace(ODD, gate_rank=5, up_activation="rs+")),
    "experts": ("int4", replace(ODD, d_ff=5 * 13, experts=Experts(5, 2))),
}
RUN_OPTIONS = {"tokens": 6 * 2048, "context": 32, "sparsity": 0.8, "sampled": 0, "lr": 0.01, "seed": 7}
STOPPED_AFTER = 3  # steps, of six


def random_model(config, dtype, seed):
    """A checkpoint whose thresholds are all above zero, and far from any gate that `TOKENS` give.

    A gate close to its threshold could be live on one processor and dead on another, and the logits would jump.
    """
    arrays = tiny.arrays(config, seed)

    def middle_of_widest_gap(layer, gates):  # (T, H)
        bounds = np.broadcast_to([[0.1], [1.5]], (2, config.d_ff))
        edges = np.sort(np.concatenate([bounds, np.clip(gates, *bounds)]), axis=0)
        widest, units = np.diff(edges, axis=0).argmax(axis=0), np.arange(config.d_ff)
        arrays[f"layers.{layer}.threshold"] = (edges[widest, units] + edges[widest + 1, units]) / 2
        return arrays[f"layers.{layer}.threshold"]

    without_thresholds = Checkpoint(config, FORMATS[dtype], from_arrays(arrays))
    tiny.network(without_thresholds).forward(np.array([TOKENS]), middle_of_widest_gap)
    return Checkpoint(config, FORMATS[dtype], from_arrays(arrays))


def keep_logits(model, path):
    """Record what the CPU decoder gives for `TOKENS`, which is what later releases must give."""
    logits = castref.load(model, "cpu", threads=2).logits(TOKENS)
    np.savez(path, tokens=TOKENS, logits=logits)


def write_chat_model(path):
    """A file with a tokenizer, a chat template and a record of its cast."""
    config = tiny.config(
        vocab_size=260, n_layers=1, gate_rank=5, up_activation="rs+", rope_scaling=RopeScaling("linear", 2.0)
    )
    casting = {"tokens": 0, "data": "random"}
    checkpoint = replace(tiny.checkpoint(config, "int4", threshold=0.1), text=TEXT, casting=casting)
    write_cast_file(path, checkpoint)
    messages = [{"role": "user", "content": "héllo"}]
    tokens = Tokenizer(TEXT, config.vocab_size).encode_chat(messages)
    logits = reference.logits(checkpoint, tokens)[-1].round(3).tolist()
    expected = {"messages": messages, "tokens": tokens, "logits": logits, "casting": casting}
    path.with_suffix(".json").write_text(json.dumps(expected) + "\n")


def write_random_model(path):
    dtype, config = CAST_FILES[path.stem]
    write_cast_file(path, random_model(config, dtype, seed=list(CAST_FILES).index(path.stem)))
    keep_logits(path, path.with_suffix(".npz"))


def write_export(folder):
    config = replace(NARROW, gate_rank=3, up_activation="rs+", qkv_bias=True)
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source.safetensors")
        write_cast_file(source, replace(random_model(config, "f32", seed=10), text=TEXT))
        castref.export(source, folder)
    keep_logits(folder, folder.with_suffix(".npz"))


def write_unfinished_run(folder):
    """A cast that was stopped midway, beside the result and the log of the same cast when it is not stopped."""
    distill = castref.Recipe.named("distill")

    @functools.wraps(distill.schedule)  # a resume file knows a schedule by its name
    def interrupted(step, steps):
        if step == STOPPED_AFTER:
            raise KeyboardInterrupt
        return distill.schedule(step, steps)

    folder.mkdir()
    with chdir(folder):  # a cast file records its teacher's path as it was given
        source = tiny.checkpoint(replace(NARROW, activation="silu"), seed=11)
        write_cast_file(Path("source.safetensors"), replace(source, text=TEXT))
        # The text is one line, so that a checkout which changes line endings cannot change its checksum.
        Path("text.txt").write_text(tiny.prose(1400).replace("\n", ""), "utf-8")
        Path("options.json").write_text(json.dumps(RUN_OPTIONS) + "\n")
        cast = functools.partial(
            castref.cast, "source.safetensors", data="text.txt", device="cpu", threads=2, **RUN_OPTIONS
        )
        cast("finished.safetensors", log="finished.jsonl")
        keep_logits("finished.safetensors", "finished.npz")
        with suppress(KeyboardInterrupt):
            cast("cast.safetensors", recipe=replace(distill, schedule=interrupted))


def main():
    FOLDER.mkdir(exist_ok=True)
    writers = {f"{name}.safetensors": write_random_model for name in CAST_FILES}
    writers |= {"chat.safetensors": write_chat_model, "export": write_export, "unfinished": write_unfinished_run}
    for name, write in writers.items():
        if (FOLDER / name).exists():
            print(f"kept {name}")
        else:
            write(FOLDER / name)
            print(f"wrote {name}")


if __name__ == "__main__":
    main()
