"""The files that are compared, each with the engine that runs it, behind one interface for scoring and timing."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from statistics import mean
from typing import Any

from exam import Exam
from gguf_twin import read_twin, weight_bytes
from peer_builds import Build, Task, Trial, cache_element_bytes
from peer_files import CALIBRATED, Folder, checksum, say

import castref
from castref.analysis.bench_decode import DecodeTimer
from castref.dial import at_bits
from castref.model import Model
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.castfile import bytes_per_token
from castref_engine.checkpoint.sources import open_checkpoint
from castref_engine.errors import CastrefError


@cache
def _shared(path: Path) -> Checkpoint:
    """A file whose settings share one copy of its weights."""
    checkpoint = open_checkpoint(path)
    return replace(checkpoint, source=cache(checkpoint.source))


class OurFile:
    """A cast or a converted model, run by castref."""

    def __init__(self, name: str, path: Path, exam: Exam, threads: int, kv_dtype: str, bits: float | None = None):
        self.name = name if bits is None else f"{name} --bits {bits:g}"
        self._path, self._exam, self._threads, self._kv_dtype, self._bits = path, exam, threads, kv_dtype, bits
        self._checkpoint = at_bits(_shared(path), bits)
        self._timers: dict[Task, DecodeTimer] = {}
        self._timed_bits: dict[Task, list[float]] = {}  # of each pass
        self._decode_bytes: dict[Task, list[float]] = {}

    @cached_property
    def _model(self) -> Model:
        return Model(self._checkpoint, "cpu", self._threads, kv_dtype=self._kv_dtype)

    def describe(self) -> dict[str, Any]:
        engine = {"engine": "castref", "version": castref.__version__, "kv_dtype": self._kv_dtype}
        timed = {task.name: mean(bits) for task, bits in self._timed_bits.items()}
        return engine | {"format": self._checkpoint.format.name, "setting": self._bits, "timed_bits": timed}

    def quality(self) -> dict[str, Any]:
        key = [checksum(self._path), self._bits]
        scored = self._exam.score(self.name, key, lambda: self._checkpoint, self._kv_dtype)
        return scored | {"bytes_per_token": bytes_per_token(self._checkpoint, scored["bits"])}

    def rate(self, task: Task) -> float:
        """Tokens a second on the scored text, since the bits depend on it. Each short pass has a passage of its own."""
        if task not in self._timers or not task.is_long:
            windows = self._exam.windows
            first = len(self._timed_bits.get(task, ())) % len(windows)
            text = [token for window in windows[first:] + windows[:first] for token in window]
            context, steps = (2, 1) if task.context is None else (task.context, task.tokens)
            self._timers[task] = DecodeTimer(self._model, context, steps, text=text)
        timer = self._timers[task]
        if task.context is None:
            rate = timer.prefill(task.tokens, dense=False)
        else:
            rate = timer.decode(dense=False)
            self._timed_bits.setdefault(task, []).append(timer.sequences[0].bits)
            self._decode_bytes.setdefault(task, []).append(timer.bytes_per_token())
        time.sleep(0.05)  # until our threads have stopped spinning
        return rate

    def decode_bytes(self, task: Task) -> float:
        """Of weights and KV cache, for a token."""
        return mean(self._decode_bytes[task])


class PeerFile:
    """One of the peers' formats, as a build runs it."""

    def __init__(self, build: Build, format: str, source: Checkpoint, folder: Folder, exam: Exam) -> None:
        self.name, self.build, self.format = f"{build.name} {format}", build, format
        self.trials: dict[Task, Trial] = {}
        self._path, self._source, self._folder, self._exam = folder.path(format), source, folder, exam

    def describe(self) -> dict[str, Any]:
        return {
            "engine": self.build.name,
            "version": self.build.version,
            "format": self.format,
            "importance_matrix": self.format in CALIBRATED,
            "bytes_per_token": self._weight_bytes,
            "settings": {task.name: trial.settings for task, trial in self.trials.items()},
            "trial_tokens_per_s": {task.name: trial.rate for task, trial in self.trials.items()},
        }

    def quality(self) -> dict[str, Any]:
        return peer_quality(self.format, self._source, self._folder, self._exam)

    def tune(self, tasks: Sequence[Task], like: "PeerFile | None", hardware: str) -> None:
        """Find the best settings for each task. A search starts from the first task's, or from a file ``like`` it.

        Trials at a long context are slow, and only attention differs there, so there the other file's stand.
        """
        for task in tasks:
            if like and task.is_long:
                self.trials[task] = like.trials[task]
                continue
            start = like.trials[task] if like else self.trials.get(tasks[0])
            key = [self.build.checksum, checksum(self._path), hardware, task]
            search = partial(self._search, task, start, same_task=like is not None)
            self.trials[task] = Trial(*self._folder.remembered("settings", key, search))

    def _search(self, task: Task, start: Trial | None, same_task: bool) -> Trial:
        say(f"finding the best settings of {self.name} for {task.name}")
        return self.build.best_settings(self._path, task, start and start.settings, same_task)

    def rate(self, task: Task) -> float:
        return self.build.rate(self._path, task, self.trials[task].settings)

    @cached_property
    def _weight_bytes(self) -> int:
        return self._folder.remembered("bytes", checksum(self._path), partial(weight_bytes, self._path))

    def decode_bytes(self, task: Task) -> float:
        """Of weights and KV cache, for a token."""
        config, positions = self._source.config, (task.context or 0) - (task.tokens - 1) / 2
        elements = 2 * config.n_layers * config.n_kv_heads * config.head_dim * positions
        return self._weight_bytes + elements * cache_element_bytes(self.trials[task].settings)


def peer_quality(format: str, source: Checkpoint, folder: Folder, exam: Exam) -> dict[str, Any]:
    path = folder.path(format)
    if not path.exists():
        raise CastrefError(f"there is no {path}; add prepare to --stages")
    scored = exam.score(format, checksum(path), partial(read_twin, source, path))
    return {metric: value for metric, value in scored.items() if metric != "bits"}


Contestant = OurFile | PeerFile
