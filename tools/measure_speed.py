"""The benchmarks behind docs/performance.md, as JSON lines. Run it with nothing else running.

python tools/measure_speed.py start ffn --model cast.safetensors
python tools/measure_speed.py ffn shapes 7b graded torch models --device cuda --model ... > docs/figures/cuda.jsonl
"""

import argparse
import functools
import gc
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

import castref
from castref.analysis import synthetic
from castref.analysis.bench_decode import DecodeTimer, bench_decode
from castref.analysis.bench_ffn import bench_ffn
from castref.devices import open_bandwidth
from castref_engine.checkpoint.formats import INT4
from castref_gpu.runtime import cuda_runtime

GATES, DTYPES = ("standard", "lopa"), ("f32", "bf16", "int8", "int4")
ON_CUDA = {"context": 128, "steps": 64, "rounds": 5, "device": "cuda"}


class Card(NamedTuple):
    """As its maker rates it."""

    multiprocessors: int
    gigahertz: float
    bandwidth: float


OWNED_CARDS = {"RTX 3060": Card(28, 1.78, 360e9), "RTX 4090": Card(128, 2.52, 1008e9)}
_OWNED_SHARED, _H200_GIGAHERTZ = 96_256, 1.98
_STREAMED_SHARE = 0.92  # of its rated bandwidth, that a plain read reaches on the H200


def _ffn(device: str, **options) -> dict:
    result = bench_ffn(device=device, seconds=3 if device == "cpu" else 0.2, **options)
    if device == "cuda" and result["dtype"] in ("f32", "bf16", "int4") and result["gate"] == "standard":
        from torch_baselines import torch_ffn_us

        result["torch_us"] = torch_ffn_us(result["d_model"], result["d_ff"], result["dtype"], result["layers"])
    return result | {"up_activation": options.get("up_activation")}


def ffn(arguments: argparse.Namespace) -> Iterator[dict]:
    yield from (_ffn(arguments.device, dtype=dtype, gate=gate) for dtype in DTYPES for gate in GATES)


def shapes(arguments: argparse.Namespace) -> Iterator[dict]:
    """Time the paper's other FFN cases: 95%, the second skip, and its smaller layer."""
    yield _ffn(arguments.device, dtype="f32", gate="lopa", sparsity=0.95)
    yield _ffn(arguments.device, dtype="bf16", gate="lopa", up_activation="rs+")
    for dtype in ("f32", "bf16"):
        yield _ffn(arguments.device, d_model=2560, d_ff=7168, dtype=dtype)
        yield _ffn(arguments.device, d_model=2560, d_ff=7168, dtype=dtype, gate="lopa", rank=400)


def seven_b(arguments: argparse.Namespace) -> Iterator[dict]:
    cases: list[dict] = [{"gate": "lopa"}]
    cases += [{"sparsity": sparsity, "dtype": dtype} for sparsity in (0, 0.9) for dtype in ("bf16", "int8", "int4")]
    cases += [{"read": read, "dtype": dtype} for dtype in ("int8", "int4") for read in (0.56, 0.4)]
    yield from (bench_decode(synthetic="7B", **case, **ON_CUDA) | {"case": case} for case in cases)


def _in_turn(timers: dict[str, DecodeTimer]) -> dict[str, float]:
    rounds = [[timer.decode(False) for timer in timers.values()] for _ in range(ON_CUDA["rounds"])]
    return dict(zip(timers, map(median, zip(*rounds, strict=True)), strict=True))


def graded(arguments: argparse.Namespace) -> Iterator[dict]:
    """The 7B shape on CUDA, graded and in dense int4, in turn: on this card, and as if on others.

    For another card, it takes that one's multiprocessors and shared memory, and its weights come from the L2 cache.
    The estimate is then between the longer of that time and the bytes' time, and their sum.
    """
    shape, runtime = synthetic.SHAPES["7B"], cuda_runtime()
    sources = {"graded": synthetic.graded_checkpoint(shape, 2.75), "int4": synthetic.checkpoint(shape, INT4, 0)}
    sources = {name: replace(each, source=functools.cache(each.source)) for name, each in sources.items()}
    own = {name: getattr(runtime, name) for name in ("multiprocessors", "max_shared", "copy_engine", "cached_weights")}
    small = {"max_shared": _OWNED_SHARED, "copy_engine": False, "cached_weights": True}
    cases = {"this card": {}, "no copy engine": {"copy_engine": False}}
    cases |= {name: {**small, "multiprocessors": card.multiprocessors} for name, card in OWNED_CARDS.items()}
    for case, changes in cases.items():
        vars(runtime).update(own | changes)
        models = {name: castref.Model(each, "cuda") for name, each in sources.items()}
        timers = {name: DecodeTimer(each, ON_CUDA["context"], ON_CUDA["steps"]) for name, each in models.items()}
        for name, rate in _in_turn(timers).items():
            record = {"case": case, "dtype": name, "decode_tokens_per_s": rate, "bits": timers[name].sequences[0].bits}
            record |= {"bytes_per_token": (read := timers[name].bytes_per_token()), "hardware": runtime.name}
            if card := OWNED_CARDS.get(case):
                times = _H200_GIGAHERTZ / card.gigahertz / rate, read / (_STREAMED_SHARE * card.bandwidth)
                record["estimated_tokens_per_s"] = [1 / sum(times), 1 / max(times)]
            yield record | {"weights": "synthetic"}
        del models, timers
    vars(runtime).update(own)


def families(arguments: argparse.Namespace) -> Iterator[dict]:
    """Graded decode at the shapes of three families, in turn, and where the time of a prompt of 512 tokens goes."""
    names, device = ("3B", "qwen3.5-4b", "gemma4-e4b"), arguments.device
    decoders, timers, read_memory = {}, {}, open_bandwidth(device, None)
    for name in names:
        model = castref.Model(synthetic.graded_checkpoint(synthetic.SHAPES[name], 2.75), device, context=1024)
        decoders[name], timers[name] = model.decoder, DecodeTimer(model, 128, 16 if device == "cpu" else 64)
    rounds = [[read_memory(), *(timer.decode(False) for timer in timers.values())] for _ in range(9)]
    peaks, *rates = np.transpose(rounds)
    shares = [rate * timer.bytes_per_token() / peaks for rate, timer in zip(rates, timers.values(), strict=True)]
    for (name, timer), rate, share in zip(timers.items(), rates, shares, strict=True):
        record = {"shape": name, "decode_tokens_per_s": median(rate), "bytes_per_token": timer.bytes_per_token()}
        record |= {
            "bandwidth_share": median(share),
            "of_3b_s_share": np.quantile(share / shares[0], [0.25, 0.5, 0.75]).tolist(),
        }
        record["prefill_tokens_per_s"] = median(timer.prefill(512, False) for _ in range(3))
        spent = decoders[name].stage_seconds = {}
        timer.prefill(512, False)
        record["prefill_shares"] = {stage: seconds / sum(spent.values()) for stage, seconds in spent.items()}
        yield record | {"bits": timer.sequences[0].bits, "weights": "synthetic", "hardware": decoders[name].description}


def compiled(arguments: argparse.Namespace) -> Iterator[dict]:
    from torch_baselines import compiled_tokens_per_s

    for dtype in ("bf16", "int4"):
        yield {"dtype": dtype, "tokens_per_s": compiled_tokens_per_s(synthetic.SHAPES["7B"], ON_CUDA["context"], dtype)}


def models(arguments: argparse.Namespace) -> Iterator[dict]:
    """Each --model on CUDA: alone, in a batch of 8, and its time to the first token after a short prompt."""
    for model in arguments.model:
        name = {"weights": Path(model).name}
        yield from (bench_decode(model, batch=batch, **ON_CUDA) | name for batch in (1, 8))
        yield name | {"first_token_ms": first_token_ms(castref.load(model, "cuda"))}


def first_token_ms(model: castref.Model) -> dict[int, float]:
    """By the prompt's length: the time of a whole call that generates one token, once warm."""
    text, found = DecodeTimer(model, 2, 1).text, {}
    for length in (2, 8, 16, 64, 128):
        seconds, prompt = [], model.tokenizer.decode(text(length).tolist())
        for _ in range(8):
            started = time.perf_counter()
            model.generate(prompt, max_tokens=1, temperature=0)
            seconds.append(time.perf_counter() - started)
        found[length] = 1e3 * median(seconds[1:])
    return found


def _python(*words: str) -> tuple[float, int]:
    """The seconds and the peak bytes of a new interpreter."""
    started = time.perf_counter()
    child = subprocess.Popen([sys.executable, *words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, child.returncode, usage = os.wait4(child.pid, 0)
    if child.returncode:
        raise RuntimeError(f"{words} failed")
    return time.perf_counter() - started, usage.ru_maxrss * 1024


def generate_once(model: Path | str, tokens: int) -> tuple[float, int]:
    flags = ("--model", str(model), "--device", "cpu", "--prompt", "The", "--max-tokens", str(tokens), "--ignore-eos")
    return _python("-m", "castref.generate", *flags)


def start(arguments: argparse.Namespace) -> Iterator[dict]:
    """The time to a first token against a bare import of Numba, and the peak memory, for each --model.

    A child starts with its parent's peak, so this suite must come first.
    """
    for model in arguments.model:
        pairs = [(_python("-c", "import numba")[0], generate_once(model, 1)[0]) for _ in range(5)]
        numba, first = map(median, zip(*pairs, strict=True))
        extra = generate_once(model, 60)[1] - Path(model).stat().st_size
        yield {
            "model": Path(model).name,
            "import_numba_s": numba,
            "first_token_s": first,
            "mb_beyond_file": extra / 1e6,
        }


SUITES = {
    "ffn": ffn,
    "shapes": shapes,
    "7b": seven_b,
    "graded": graded,
    "families": families,
    "torch": compiled,
    "models": models,
    "start": start,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--model", nargs="*", default=[], help="cast files, for the suites start and models")
    given = parser.parse_args()
    for suite in given.suites:
        for record in SUITES[suite](given):
            rounded = json.loads(json.dumps(record), parse_float=lambda text: float(f"{float(text):.4g}"))
            print(json.dumps({"suite": suite} | rounded), flush=True)
            gc.collect()
