"""Compares castref's files with those of llama.cpp-like builds, in NLL and in speed, on the same model and threads.

    pip install gguf
    python tools/compare_llama_cpp.py --model HuggingFaceTB/SmolLM2-360M-Instruct --folder files --text book.txt \\
        --peer llama.cpp llama/bin --peer ik_llama.cpp ik/bin --files cast.safetensors SmolLM2-135M=small.safetensors

Prints a JSON line for each file, from which plot_figures.py draws. The stages can run apart:

    prepare  Each build rounds its own files. IQ4_NL, IQ4_XS and Q4_K_M get an importance matrix.
    score    NLL on the tokens of `castref evaluate --context 512`. llama-perplexity scores only half of each window, so
             a peer's file is dequantised and run by castref in f32, which spares it its rounding of activations.
    tune     A short trial finds each build's best settings for each file and task. `time` does it if need be.
             Above a context of 512 it tries an 8-bit KV cache too, whose rounding the peer's NLL is spared.
    time     All files take turns over several rounds. Rates are medians, and so are ratios, taken within each round.

All but the timings are kept in the folder. Delete results/settings-* there to tune again, and nll-* to score again.
"""

import argparse
import json
import platform
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from contestants import Contestant, Exam, OurFile, PeerFile
from peer_builds import Build, Task
from peer_files import FORMATS, Folder, checksum, say

from castref.devices import open_bandwidth
from castref_engine.checkpoint.sources import open_checkpoint
from castref_engine.cpu.feedforward import describe
from castref_engine.errors import CastrefError, check_integer

STAGES = ("prepare", "score", "tune", "time")
STEPS = 32  # of decode, in a pass


def processor_name() -> str:
    listing = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", listing.read_text()) if listing.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def race(contestants: Sequence[Contestant], tasks: Sequence[Task], rounds: int, threads: int) -> list[dict[str, Any]]:
    """Each contestant's timings. castref's files get their ratios to each of the peers' too."""
    read_memory = open_bandwidth("cpu", threads)
    rates = np.zeros((len(contestants), len(tasks), rounds))
    bandwidth = np.zeros((len(tasks), rounds))
    for round_ in range(rounds):
        say(f"round {round_ + 1} of {rounds}")
        for column, task in enumerate(tasks):
            bandwidth[column, round_] = median(read_memory() for _ in range(3))
            # The order turns, so that nobody always follows the same other.
            for row in range(len(contestants))[:: -1 if round_ % 2 else 1]:
                rates[row, column, round_] = contestants[row].rate(task)

    def by_task(values: np.ndarray) -> dict[str, float]:
        """The medians of (tasks, rounds) values."""
        return {task.name: float(np.median(row)) for task, row in zip(tasks, values, strict=True)}

    peers = {each.name: own for each, own in zip(contestants, rates, strict=True) if isinstance(each, PeerFile)}
    results = []
    for contestant, own in zip(contestants, rates, strict=True):
        result: dict[str, Any] = {"tokens_per_s": by_task(own), "peak_gb_per_s": float(np.median(bandwidth)) / 1e9}
        result["bandwidth_share"] = {
            task.name: contestant.decode_bytes(task) * by_task(own / bandwidth)[task.name]
            for task in tasks
            if task.context is not None
        }
        if isinstance(contestant, OurFile):
            result["ratios"] = {name: by_task(own / theirs) for name, theirs in peers.items()}
        result["rounds"] = {task.name: row.round(2).tolist() for task, row in zip(tasks, own, strict=True)}
        results.append(result)
    return results


def gather(arguments: argparse.Namespace) -> list[Contestant]:
    """castref's files and then the peers', which are made here if the stages include that."""
    threads, builds = arguments.threads, []
    for words in arguments.peer:
        if len(words) not in (2, 3):
            raise CastrefError(f"--peer takes a name, a folder and perhaps a version; got {' '.join(words)}")
        builds.append(Build(words[0], Path(words[1]), threads, *words[2:]))
    source = open_checkpoint(arguments.model)
    folder = Folder(arguments.folder, source, builds, arguments.calibration, threads)
    contestants: list[Contestant] = []
    for files, kv_dtype, suffix in ((arguments.files, "auto", ""), (arguments.int8_kv_files, "int8", ", int8 KV")):
        for given in files:
            name, _, path = given.rpartition("=")
            name = name or Path(path).stem + suffix
            contestants.append(OurFile(name, Path(path), source.config, folder, threads, kv_dtype))
    for build in builds:
        seen: dict[str, str] = {}
        for format in arguments.formats:
            peer = PeerFile(build, format, source.config, folder, f"{processor_name()} {describe(threads)}", threads)
            if "prepare" in arguments.stages:
                folder.prepare(build, format)
            elif not peer.path.exists():
                raise CastrefError(f"{arguments.folder} has no file for {peer.name}; add prepare to --stages")
            if (same := seen.setdefault(checksum(peer.path), format)) == format:
                contestants.append(peer)
            else:
                say(f"{peer.name} is left out: it is the same file as {same}")
    if len({contestant.name for contestant in contestants}) < max(len(contestants), 1):
        raise CastrefError("give at least one file or peer, and a name of its own to each")
    return contestants


def compare(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    for name, least in (("threads", 1), ("rounds", 1), ("prefill", 0), ("max_tokens", 2)):
        check_integer(name, getattr(arguments, name), least)
    for context in arguments.contexts:
        check_integer("a context", context, STEPS + 1)
    for path in filter(None, (arguments.text, arguments.calibration)):
        if not path.is_file():
            raise CastrefError(f"{path} is not a file; give a text file")
    if "score" in arguments.stages and arguments.text is None:
        raise CastrefError("there is no text to score; give --text, or leave score out of --stages")
    tasks = [Task(STEPS, context) for context in sorted(set(arguments.contexts))]
    if arguments.prefill:
        tasks.append(Task(arguments.prefill))
    if "time" in arguments.stages and not tasks:
        raise CastrefError("there is nothing to time; give --contexts or --prefill, or leave time out of --stages")

    contestants = gather(arguments)
    figures: list[dict[str, Any]] = [{"nll": None, "read": None} for _ in contestants]
    for contestant, own in zip(contestants, figures, strict=True):
        if arguments.text is not None:
            own |= contestant.quality(Exam(arguments.text, arguments.max_tokens), "score" in arguments.stages)
        if "time" in arguments.stages or ("tune" in arguments.stages and isinstance(contestant, PeerFile)):
            contestant.get_ready(tasks)
    if "time" in arguments.stages:
        for own, timings in zip(figures, race(contestants, tasks, arguments.rounds, arguments.threads), strict=True):
            own |= timings
    run = {
        "model": arguments.name or Path(arguments.model).name.removesuffix(".safetensors"),
        "processor": processor_name(),
        "hardware": describe(arguments.threads),
        "threads": arguments.threads,
        "calibration": arguments.calibration.name if arguments.calibration else "sampled",
    }
    return [{"name": each.name} | each.describe() | own | run for each, own in zip(contestants, figures, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="the original, from which the peers' files are made")
    parser.add_argument("--name", help="the original's name in the results (default: its file's)")
    parser.add_argument("--folder", type=Path, required=True, help="where files and results are kept")
    parser.add_argument(
        "--peer", nargs="+", action="append", default=[], metavar="WORD", help="NAME FOLDER [VERSION]; may be repeated"
    )
    parser.add_argument("--files", nargs="+", default=[], metavar="[NAME=]FILE", help="castref's files")
    parser.add_argument(
        "--int8-kv-files", nargs="+", default=[], metavar="[NAME=]FILE", help="those to score and time with an int8 KV"
    )
    parser.add_argument("--formats", nargs="+", default=list(FORMATS), choices=FORMATS, help="head8: a head in Q8_0")
    parser.add_argument("--stages", nargs="+", default=STAGES, choices=STAGES)
    parser.add_argument("--calibration", type=Path, help="the importance matrix's text (default: a light cast's)")
    parser.add_argument("--text", type=Path, help="the text that NLL is measured on")
    parser.add_argument("--max-tokens", type=int, default=8192)
    parser.add_argument("--contexts", nargs="*", type=int, default=[64, 2048], help="at which decode is timed")
    parser.add_argument("--prefill", type=int, default=256, help="tokens; 0 leaves it out")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    try:
        for line in compare(parser.parse_args()):
            print(json.dumps(line))
    except CastrefError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
