"""The files that are compared, each with the engine that runs it, behind one interface for scoring and timing."""

import time
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from peer_builds import Build, Settings, Task, cache_element_bytes
from peer_files import FORMATS, Folder, checksum, say

import castref
from castref.analysis.bench_decode import DecodeTimer
from castref.analysis.nll import evaluate
from castref.casting.teachers import fingerprint
from castref.model import Model
from castref_engine.checkpoint.castfile import bytes_per_token
from castref_engine.checkpoint.sources import open_checkpoint
from castref_engine.config import ModelConfig
from castref_engine.errors import CastrefError

WINDOW = 512


class Exam(NamedTuple):
    """The tokens that NLL is measured on."""

    text: Path
    max_tokens: int

    @property
    def key(self) -> list[object]:
        return [checksum(self.text), self.max_tokens, WINDOW]

    def score(self, model: Model) -> dict[str, Any]:
        result = evaluate(model, text=self.text, context=WINDOW, max_tokens=self.max_tokens)
        return {name: result[name] for name in ("nll", "read", "tokens")}


class OurFile:
    """A cast, a converted model or another model, run by castref."""

    def __init__(self, name: str, path: Path, source: ModelConfig, folder: Folder, threads: int, kv_dtype: str) -> None:
        self.name = name
        self._kv_dtype = kv_dtype
        self._path = path
        self._folder = folder
        self._threads = threads
        self._checkpoint = open_checkpoint(path)
        self._timers: dict[Task, DecodeTimer] = {}
        config = self._checkpoint.config
        if config.vocab_size != source.vocab_size:
            raise CastrefError(f"{path} has another vocabulary, so its NLL cannot be compared; leave it out")
        if (config.n_layers, config.d_model) != (source.n_layers, source.d_model):
            self._kind = "other model"
        else:
            self._kind = "converted" if self._checkpoint.casting is None else "cast"

    @cached_property
    def _model(self) -> Model:
        return castref.load(self._path, "cpu", self._threads, kv_dtype=self._kv_dtype)

    def describe(self) -> dict[str, Any]:
        recipe = (self._checkpoint.casting or {}).get("recipe", {}).get("name")
        engine = {"engine": "castref", "version": castref.__version__, "kv_dtype": self._kv_dtype}
        return engine | {"kind": self._kind, "recipe": recipe, "format": self._checkpoint.format.name}

    def quality(self, exam: Exam, compute: bool) -> dict[str, Any]:
        def score() -> dict[str, Any]:
            say(f"scoring {self.name}")
            return exam.score(self._model)

        key: list[object] = [checksum(self._path), exam.key]
        if self._kv_dtype != "auto":
            key.append(self._kv_dtype)
        scored = self._folder.remembered("nll", key, score if compute else None)
        return {} if scored is None else scored | {"bytes_per_token": bytes_per_token(self._checkpoint, scored["bits"])}

    def get_ready(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            context, steps = (2, 1) if task.context is None else (task.context, task.tokens)
            self._timers[task] = DecodeTimer(self._model, context, steps)

    def rate(self, task: Task) -> float:
        """Tokens a second, in a pass that follows one to warm up."""
        timer = self._timers[task]
        run = partial(timer.prefill, task.tokens) if task.context is None else timer.decode
        run(dense=False)
        rate = run(dense=False)
        time.sleep(0.05)  # until our threads have stopped spinning
        return rate

    def decode_bytes(self, task: Task) -> float:
        """Of weights and KV cache, for a token of the last pass."""
        return self._timers[task].bytes_per_token()


class PeerFile:
    """One of `FORMATS`, as a build rounds and runs it."""

    def __init__(self, build: Build, format: str, source: ModelConfig, folder: Folder, hardware: str, threads: int):
        self.name = f"{build.name} {format}"
        self.path = folder.path(build, format)
        self._build = build
        self._format = format
        self._config = source
        self._folder = folder
        self._hardware = hardware
        self._threads = threads
        self._settings: dict[Task, Settings] = {}

    def describe(self) -> dict[str, Any]:
        return {
            "engine": self._build.name,
            "version": self._build.version,
            "build_checksum": self._build.checksum,
            "kind": "peer",
            "format": self._format,
            "importance_matrix": FORMATS[self._format].calibrated,
            "bytes_per_token": self._folder.weight_bytes(self.path),
            "settings": {task.name: settings for task, settings in self._settings.items()},
        }

    def quality(self, exam: Exam, compute: bool) -> dict[str, Any]:
        def score() -> dict[str, Any]:
            say(f"scoring {self.name}")
            with self._folder.dequantised(self._build, self.path) as weights:
                # Two builds often round alike, and write files that differ only in their headers.
                key = [fingerprint(weights), exam.key]
                return self._folder.remembered("nll", key, lambda: exam.score(Model(weights, "cpu", self._threads)))

        scored = self._folder.remembered("nll", [checksum(self.path), exam.key], score if compute else None)
        return {} if scored is None else scored | {"scored_by": "castref in f32, from the dequantised file"}

    def get_ready(self, tasks: Sequence[Task]) -> None:
        """Find the best settings for each task. Contexts must rise."""
        shortest: Settings | None = None
        for task in tasks:
            start = None if task.context is None else shortest
            key = [self._build.checksum, checksum(self.path), self._hardware, task]
            if task.is_long:
                key.append("8-bit cache tried")
            self._settings[task] = self._folder.remembered("settings", key, partial(self._tune, task, start))
            if task.context is not None and shortest is None:
                shortest = self._settings[task]

    def _tune(self, task: Task, start: Settings | None) -> Settings:
        say(f"finding the best settings of {self.name} for {task.name}")
        return self._build.best_settings(self.path, task, start)

    def rate(self, task: Task) -> float:
        return self._build.rate(self.path, task, self._settings[task])

    def decode_bytes(self, task: Task) -> float:
        """Of weights and KV cache, for a token."""
        config, positions = self._config, (task.context or 0) - (task.tokens - 1) / 2
        elements = 2 * config.n_layers * config.n_kv_heads * config.head_dim * positions
        return self._folder.weight_bytes(self.path) + elements * cache_element_bytes(self._settings[task])


Contestant = OurFile | PeerFile
