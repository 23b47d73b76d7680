"""Writes the test fixtures of the current format version. A fixture is made once, and never again.

PYTHONPATH=tests python tools/make_fixture.py

Those that exist are left alone: they are the evidence that files from an earlier release still open, and give the
same logits. tests/fixtures/version1 was written by the code of commit 842a4d8, with this script as of commit 9537504,
and version2 by that of commit 59514e1.
tests/fixtures/version2/casts was written by `castref.cast` of commit 59514e1, with the options that
tests/release/test_fixtures.py gives, once to the end and once until Ctrl-C.
"""

import json
import shutil
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np

import castref
import tiny
from castref import reference
from castref.text.tokenizer import Tokenizer
from castref.train.resume_file import RESUME_VERSION
from castref.train.store import Store
from castref_engine.checkpoint.base import Checkpoint, TextAssets, from_arrays
from castref_engine.checkpoint.castfile import FORMAT_VERSION, write_cast_file
from castref_engine.checkpoint.formats import F32, INT5, INT8
from castref_engine.tensors import Role
from castref_engine.world import ALONE

FOLDER = Path(__file__).resolve().parent.parent / f"tests/fixtures/version{FORMAT_VERSION}"
TOKENS = [3, 41, 59, 26, 5, 35, 8, 66, 0, 32, 38]
MESSAGES = [{"role": "user", "content": "héllo"}]
TEXT = TextAssets(tiny.byte_tokenizer().to_str(), tiny.TEMPLATE, {"bos_token": "<s>", "eos_token": "</s>"}, 256, (257,))
QUALITY = {"read": 0.7, "sparsity": 0.25, "kl": 0.125, "top1": 0.8, "nll": 6.125, "nll_against": 6.0}
QUALITY |= {"bytes_per_token": 17_000, "tokens": 511, "text": "made up"}
CASTING = {"recipe": {"name": "light"}, "tokens": 0, "quality": QUALITY}

# A tokenizer needs 258 rows of embeddings. A row of 37 weights is one whole group of 32 and a part of another.
LIGHT = tiny.config(
    vocab_size=259,
    d_model=37,
    d_ff=45,
    n_layers=1,
    n_heads=4,
    head_dim=6,
    activation="silu",
    qkv_bias=True,
    attention_out_bias=True,
    ffn_bias=True,
    thinned=True,
    first_unthinned=True,
    exact_rows=8,
)


def random_arrays(config, seed):
    """Random tensors, with thresholds of up to 0.6, and a low-bit head that is near the head but plainly not it."""
    random, arrays = np.random.default_rng(seed), {}
    for name, spec in config.tensors.items():
        values = random.standard_normal(spec.shape)
        if spec.role is Role.THRESHOLD:
            acts = spec.part != "threshold" or config.activation == "rs+"
            arrays[name] = random.uniform(0, 0.6 if acts else 0, spec.shape)
        elif spec.is_matrix:
            arrays[name] = values / np.sqrt(spec.shape[1])
        else:
            arrays[name] = 0.2 * values + (1 if spec.role is Role.GAIN else 0)
    arrays["head_mean"] /= 4
    arrays["rough_head"] = arrays[config.head_name] - arrays["head_mean"]
    return arrays


def write_chat_model(path):
    """A sparsified int5 file with one matrix in int8, a low-bit head, a tokenizer and a record of its cast.

    A decoder rounds its activations, which must tip neither a threshold nor the choice of the head's best rows.
    """
    arrays = random_arrays(LIGHT, seed=0)
    # Site A of the only layer comes before any rounding. At the others, an entry is always live or always dead.
    for site in ("attention_output", "input", "activation", "product"):
        name = f"layers.0.{site}_threshold"
        arrays[name] = np.where(arrays[name] > 0.45, 100 * arrays[name], 0)
    checkpoint = Checkpoint(LIGHT, INT5, from_arrays(arrays), TEXT, CASTING, {"layers.0.attention_out": INT8})
    tokens = Tokenizer(TEXT, LIGHT.vocab_size).encode_chat(MESSAGES)

    def with_exact_rows(count):
        return replace(checkpoint, config=replace(LIGHT, exact_rows=count))

    rough = np.sort(reference.logits(with_exact_rows(1), tokens)[-1])[::-1]
    widest_gap = max(range(4, 32), key=lambda count: rough[count - 1] - rough[count])
    write_cast_file(path, with_exact_rows(widest_gap))
    logits = reference.logits(path, tokens)[-1].round(3).tolist()
    expected = {"messages": MESSAGES, "tokens": tokens, "logits": logits, "casting": CASTING}
    path.with_suffix(".json").write_text(json.dumps(expected) + "\n")


def write_export(folder):
    """A narrow sparsified model with a LoPA gate, in float32, beside the reference's logits for `TOKENS`."""
    config = replace(LIGHT, d_model=13, d_ff=27, n_layers=2, n_heads=2, n_kv_heads=1, gate_rank=3, activation="rs+")
    checkpoint = Checkpoint(config, F32, from_arrays(random_arrays(config, seed=1)), TEXT, CASTING)
    with tempfile.TemporaryDirectory() as scratch:
        write_cast_file(source := Path(scratch, "source.safetensors"), checkpoint)
        castref.export(source, folder)
    logits = reference.logits(checkpoint, TOKENS).astype(np.float32)
    np.savez(folder.with_suffix(".npz"), tokens=TOKENS, logits=logits)


def write_graded_cast(path):
    """A graded cast with its export and the reference's logits, and the same run stopped while it measured."""
    source, options = FOLDER.parent / "version1/unfinished/source.safetensors", {"bits": 3, "context": 32}
    tokens = {"_GRADING_TOKENS": 128, "_GRADING_AT_ONCE": 64, "_NEEDED_TUNING_TOKENS": 128}
    with patch.multiple("castref.casting.budget", **tokens), tempfile.TemporaryDirectory() as scratch:
        castref.cast(source, path, device="cpu", **options)
        stopping = patch("castref.casting.graded.sensitivity.fit_probes", side_effect=KeyboardInterrupt)
        with stopping, suppress(KeyboardInterrupt):
            castref.cast(source, Path(scratch, "out"), device="cpu", **options)
        shutil.copy(Path(scratch, "out.resume"), path.with_suffix(".resume"))
    castref.export(path, FOLDER / "graded-export")
    np.savez(path.with_suffix(".npz"), tokens=TOKENS, logits=reference.logits(path, TOKENS).astype(np.float32))


def write_layer_kinds(folder):
    """For each kind of layer of Qwen3.5 and Gemma 4: a cast file, what castref reads of its export, and logits."""
    folder.mkdir()
    for name in ("delta-net", "shared-kv", "side-by-side"):
        config = tiny.config(**tiny.FEATURES[name], d_model=7, n_heads=2, activation="silu")
        write_cast_file(path := folder / f"{name}.safetensors", tiny.checkpoint(config, "bf16"))
        with tempfile.TemporaryDirectory() as scratch:
            castref.export(path, export := Path(scratch, "export"))
            shutil.copytree(export, folder / name, ignore=shutil.ignore_patterns("*.py", "*.md"))
        np.savez(folder / f"{name}.npz", tokens=TOKENS, logits=reference.logits(path, TOKENS).astype(np.float32))


def write_resume_file(path):
    """What every kind of run's resume file has: settings, a count of steps, arrays and checksums."""
    store = Store(path.with_suffix(""), False, ALONE)
    store.bind({"tokens": 512})
    store.put("train", {"values": np.arange(7, dtype=np.float32), "done": 3})
    store.save()


def main():
    FOLDER.mkdir(exist_ok=True)
    writers = {FOLDER / "chat.safetensors": write_chat_model, FOLDER / "export": write_export}
    writers[FOLDER / "graded.safetensors"] = write_graded_cast
    writers[FOLDER / "layers"] = write_layer_kinds
    writers[FOLDER.parent / f"version{RESUME_VERSION}.resume"] = write_resume_file
    for path, write in writers.items():
        if path.exists():
            print(f"kept {path.name}")
        else:
            write(path)
            print(f"wrote {path.name}")


if __name__ == "__main__":
    main()
