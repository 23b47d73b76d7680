"""Compares a graded file with llama.cpp's formats at equal KL, on the same model and threads.

    pip install gguf
    python tools/compare_llama_cpp.py --model HuggingFaceTB/SmolLM3-3B --graded cast.safetensors --folder files \\
        --text book.txt --peer llama.cpp llama/bin --peer ik_llama.cpp ik/bin

Prints a JSON line for each file, setting and build, from which plot_figures.py draws. The stages can run apart:

    prepare  The first build quantises the peers' files. All but Q8_0 and Q4_0 get an importance matrix.
    score    KL from the original in windows of 512. A peer's file is dequantised and run by castref in f32, which
             spares it its rounding of activations and of an 8-bit KV cache. For each format, the graded file gets a
             setting whose KL is no higher. This stage needs no build, and is much quicker with --device cuda.
    time     Short trials find each build's best settings, and drop a build that is clearly the slower. Then all take
             turns over several rounds. A ratio is to the faster build, within each round; its quartiles are given.

All but the rounds is kept in the folder. Delete results/settings-* there to tune again, and kl-* to score again.
"""

import argparse
import json
import platform
import re
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from contestants import Contestant, OurFile, PeerFile, peer_quality
from exam import Exam, setting_within
from peer_builds import Build, Task
from peer_files import FORMATS, Folder, say

from castref.devices import open_bandwidth
from castref_engine.checkpoint.sources import open_checkpoint
from castref_engine.cpu.feedforward import describe
from castref_engine.errors import CastrefError, check_integer

STAGES = ("prepare", "score", "time")
STEPS = 32  # of decode, in a pass
_DIAL = (1.8, 2.0, 2.3, 2.75, 3.2, 4.0)  # the settings that are always scored
_CLEARLY_SLOWER = 0.8  # of the faster build's rate in its trial

Rates = dict[tuple[Contestant, Task], list[float]]  # of each round


def processor_name() -> str:
    listing = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", listing.read_text()) if listing.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def tune(peers: Sequence[PeerFile], tasks: Sequence[Task], threads: int) -> set[tuple[Contestant, Task]]:
    """Find the peers' settings. Returns what is not worth timing."""
    for peer in peers:
        first = next(other for other in peers if other.build is peer.build)
        peer.tune(tasks, None if first is peer else first, f"{processor_name()} {describe(threads)}")
    return {
        (peer, task)
        for peer in peers
        for task in tasks
        for other in peers
        if other.format == peer.format and peer.trials[task].rate < _CLEARLY_SLOWER * other.trials[task].rate
    }


def race(turns: Sequence[tuple[Contestant, Task]], rounds: int, threads: int) -> tuple[Rates, float]:
    """The rates, and the memory's bandwidth in bytes a second."""
    read_memory, bandwidths = open_bandwidth("cpu", threads), []
    rates: Rates = {turn: [] for turn in turns}
    for round_ in range(rounds):
        say(f"round {round_ + 1} of {rounds}")
        for contestant, task in turns[:: -1 if round_ % 2 else 1]:  # so that nobody always follows the same other
            bandwidths.append(read_memory())
            rates[contestant, task].append(contestant.rate(task))
    return rates, median(bandwidths)


def timings(contestant: Contestant, rates: Rates, bandwidth: float) -> dict[str, Any]:
    own = {task: rounds for (whose, task), rounds in rates.items() if whose is contestant}
    decodes = [task for task in own if task.context is not None]
    return {
        "tokens_per_s": {task.name: median(rounds) for task, rounds in own.items()},
        "bandwidth_share": {
            task.name: contestant.decode_bytes(task) * median(own[task]) / bandwidth for task in decodes
        },
        "rounds": {task.name: np.round(rounds, 2).tolist() for task, rounds in own.items()},
        "peak_gb_per_s": bandwidth / 1e9,
    }


def ratios(ours: OurFile, rivals: Sequence[Contestant], rates: Rates) -> dict[str, Any]:
    """For each task, the quartiles of the ratios to the fastest rival."""
    results = {}
    for task in (task for whose, task in rates if whose is ours):
        if timed := [rival for rival in rivals if (rival, task) in rates]:
            fastest = max(timed, key=lambda rival, task=task: median(rates[rival, task]))
            quartiles = np.quantile(np.divide(rates[ours, task], rates[fastest, task]), [0.25, 0.5, 0.75])
            results[task.name] = {"against": fastest.name, "quartiles": quartiles.round(3).tolist()}
    return results


def compare(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    tasks, threads, source = tasks_of(arguments), arguments.threads, open_checkpoint(arguments.model)
    builds = [Build(name, Path(folder), threads, *version) for name, folder, *version in arguments.peer]
    folder = Folder(arguments.folder, source, builds, arguments.calibration)
    for format in arguments.formats if "prepare" in arguments.stages else ():
        folder.prepare(format)
    if not {"score", "time"} & set(arguments.stages):
        return []
    device = arguments.device if "score" in arguments.stages else None
    exam = Exam(source, arguments.text, arguments.max_tokens, folder, device, threads)

    @cache
    def graded(bits: float) -> OurFile:
        return OurFile("castref", arguments.graded, exam, threads, arguments.kv_dtype, bits)

    def equal_to(kl: float) -> OurFile:
        return graded(setting_within(kl, lambda bits: graded(bits).quality()["kl"], _DIAL))

    # Each format or other file, with the engines that run it and the setting that equals it. They are timed together.
    heats: dict[str, tuple[list[Any], OurFile]] = {}
    for format in arguments.formats:
        peers = [PeerFile(build, format, source, folder, exam) for build in builds]
        heats[format] = peers, equal_to(peer_quality(format, source, folder, exam)["kl"])
    for path in arguments.files:
        other = OurFile(f"castref {path.stem}", path, exam, threads, arguments.kv_dtype)
        heats[path.stem] = [other], equal_to(other.quality()["kl"])
    in_heats = [contestant for rivals, ours in heats.values() for contestant in (*rivals, ours)]
    contestants = list(dict.fromkeys([*in_heats, *map(graded, arguments.bits)]))
    results = {each: each.quality() for each in contestants}
    for _, ours in heats.values():
        results[ours]["equals"] = {name: {} for name, heat in heats.items() if heat[1] is ours}

    if "time" in arguments.stages:
        dropped = tune([each for each in contestants if isinstance(each, PeerFile)], tasks, threads)
        turns = [(each, task) for task in tasks for each in contestants if (each, task) not in dropped]
        rates, bandwidth = race(turns, arguments.rounds, threads)
        for each in contestants:
            results[each] |= timings(each, rates, bandwidth)
        for name, (rivals, ours) in heats.items():
            results[ours]["equals"][name] = ratios(ours, rivals, rates)
    run = {
        "model": arguments.name or Path(arguments.model).name.removesuffix(".safetensors"),
        "processor": processor_name(),
        "hardware": describe(threads),
    }
    return [{"name": each.name} | each.describe() | results[each] | run for each in contestants]


def tasks_of(arguments: argparse.Namespace) -> list[Task]:
    """Checks the arguments too."""
    for name, least in (("threads", 1), ("rounds", 1), ("prefill", 0), ("max_tokens", 2)):
        check_integer(name, getattr(arguments, name), least)
    for context in arguments.contexts:
        check_integer("a context", context, STEPS + 1)
    for path in filter(None, (arguments.text, arguments.calibration)):
        if not path.is_file():
            raise CastrefError(f"{path} is not a file; give a text file")
    for words in arguments.peer:
        if len(words) not in (2, 3):
            raise CastrefError(f"--peer takes a name, a folder and perhaps a version; got {' '.join(words)}")
    tasks = [Task(STEPS, context) for context in sorted(set(arguments.contexts))]
    tasks += [Task(arguments.prefill)] * (arguments.prefill > 0)
    if "time" in arguments.stages and not tasks:
        raise CastrefError("there is nothing to time; give --contexts or --prefill, or leave time out of --stages")
    return tasks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="the original, from which the peers' files are made")
    parser.add_argument("--name", help="the original's name in the results (default: its file's)")
    parser.add_argument("--graded", type=Path, required=True, help="its graded cast")
    parser.add_argument("--folder", type=Path, required=True, help="where files and results are kept")
    parser.add_argument(
        "--text", type=Path, required=True, help="the text that is scored, and that castref is timed on"
    )
    parser.add_argument(
        "--peer", nargs="+", action="append", default=[], metavar="WORD", help="NAME FOLDER [VERSION]; may be repeated"
    )
    parser.add_argument("--formats", nargs="*", default=["IQ4_XS", "Q4_0", "Q4_K_M", "Q3_K_M"], choices=FORMATS)
    parser.add_argument("--files", nargs="+", type=Path, default=[], help="castref's other files, to treat as formats")
    parser.add_argument("--bits", nargs="*", type=float, default=_DIAL, help="settings to time that equal no format")
    parser.add_argument("--kv-dtype", default="auto", help="castref's")
    parser.add_argument("--stages", nargs="+", default=STAGES, choices=STAGES)
    parser.add_argument("--device", default="cpu", help="that scores")
    parser.add_argument("--calibration", type=Path, help="the importance matrix's text (default: a graded cast's)")
    parser.add_argument("--max-tokens", type=int, default=8192)
    parser.add_argument("--contexts", nargs="*", type=int, default=[64, 2048], help="at which decode is timed")
    parser.add_argument("--prefill", type=int, default=512, help="tokens; 0 leaves it out")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    try:
        for line in compare(parser.parse_args()):
            print(json.dumps(line))
    except CastrefError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
