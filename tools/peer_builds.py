"""Runs the programs of one llama.cpp-like build, and finds the settings at which it is fastest."""

import hashlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from castref_engine.errors import CastrefError

Settings = Mapping[str, str]  # llama-bench's flags, and environment variables, with their values

_FLASH_ATTENTION = "-fa"
# Each switch's values, with the likelier winner first. A build gets those that its help lists.
_SWITCHES = {
    "-rtr": ("1", "0"),  # repack the weights at load
    "--repack": ("1", "0"),
    "-mmp": ("0", "1"),  # map the file
    "-lm": ("none", "mmap"),
    "-mqkv": ("0", "1"),  # join the matrices of queries, keys and values
}
_REPACKING = ("-rtr", "--repack")
# NumPy asks Linux for huge pages, so castref's weights have them. This makes malloc ask for them too.
_HUGE_PAGES = {"GLIBC_TUNABLES": ("glibc.malloc.hugetlb=1", "")}
_BYTE_CACHE = {"-ctk": "q8_0", "-ctv": "q8_0"}
_LONG_CONTEXT = 512  # above which filling the cache takes far longer than the steps that are timed
_CLEAR_WIN = 1.02  # a smaller gain in a short trial is noise


class Task(NamedTuple):
    """What is timed: a prefill of ``tokens``, or so many steps of decode that end at ``context``."""

    tokens: int
    context: int | None = None

    @property
    def name(self) -> str:
        return f"prefill_{self.tokens}" if self.context is None else f"decode_{self.context}"

    @property
    def is_long(self) -> bool:
        return self.context is not None and self.context > _LONG_CONTEXT


class Trial(NamedTuple):
    settings: Settings
    rate: float


def cache_element_bytes(settings: Settings) -> float:
    """The mean bytes of an element of the keys and values. Q8_0 has a 16-bit scale for every 32."""
    return sum(34 / 32 if flag in settings else 2 for flag in _BYTE_CACHE) / 2


class Build:
    """A folder with llama-bench, llama-quantize and perhaps llama-imatrix."""

    def __init__(self, name: str, folder: Path, threads: int, version: str | None = None) -> None:
        self.name = name
        self.version = version  # if none is given, `rate` takes the one that llama-bench reports
        self._folder = folder.resolve()
        self._threads = str(threads)
        for program in ("llama-bench", "llama-quantize"):
            if not self.has(program):
                raise CastrefError(f"{folder} has no {program}; give the folder of {name}'s programs")
        files = [self._folder / "llama-bench", *sorted(self._folder.glob("lib*.so"))]
        self.checksum = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]
        usage = subprocess.run([files[0], "--help"], capture_output=True, text=True, check=False).stdout
        self._flags = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", usage))
        self._switches = {_FLASH_ATTENTION: ("on", "off") if "--flash-attn <on" in usage else ("1", "0")}
        self._switches |= {flag: values for flag, values in _SWITCHES.items() if flag in self._flags} | _HUGE_PAGES

    def has(self, program: str) -> bool:
        return (self._folder / program).is_file()

    def quantise(self, source: Path, out: Path, format: str, *options: str | Path) -> None:
        self._run("llama-quantize", *options, source, out, format, self._threads)

    def measure_importance(self, model: Path, text: Path, out: Path) -> None:
        options = ["--parse-special", "--no-ppl", "-c", "512", "-t", self._threads]
        self._run("llama-imatrix", "-m", model, "-f", text, "-o", out, *options)

    def rate(self, model: Path, task: Task, settings: Settings) -> float:
        """Tokens a second, in a pass that follows one to warm up."""
        passes = 1 if task.context is None else 2  # a prefill is long enough for llama-bench's own warm-up to do
        if task.context is None:
            work = ["-p", task.tokens, "-n", 0]
        elif "-d" in self._flags:
            work = ["-p", 0, "-n", task.tokens, "-d", task.context - task.tokens]
        elif "-gp" in self._flags:
            work = ["-p", 0, "-n", 0, "-gp", f"{task.context - task.tokens},{task.tokens}"]
            if task.is_long:
                passes = 1  # every pass would fill the cache again, and filling it is a warm-up
        else:
            raise CastrefError(f"{self.name}'s llama-bench has neither -d nor -gp to set a context; use a newer build")
        flags = [word for flag, value in settings.items() if flag.startswith("-") for word in (flag, value)]
        variables = {name: value for name, value in settings.items() if not name.startswith("-")}
        common = ["-m", model, "-t", self._threads, "-ngl", 0, "-r", passes, "-o", "json"]
        output = self._run("llama-bench", *common, *work, *flags, variables=variables)
        result, _ = json.JSONDecoder().raw_decode(output, output.index("{"))  # forks print other lines around it
        self.version = self.version or f"build {result['build_number']}, commit {result['build_commit']}"
        return 1e9 * task.tokens / result["samples_ns"][-1]

    def best_settings(self, model: Path, task: Task, start: Settings | None, same_task: bool) -> Trial:
        """Flip one switch at a time, and keep each flip that wins.

        ``start`` is the best for another file at the same task, or else for this file at another task. Then only what
        may differ is tried: repacking, or flash attention. A long context also tries an 8-bit KV cache.
        """
        settings = dict(start or {flag: values[0] for flag, values in self._switches.items()})
        best = Trial(settings, self.rate(model, task, settings))
        differing = _REPACKING if same_task else (_FLASH_ATTENTION, *_REPACKING * (task.context is None))
        for flag in (flag for flag in self._switches if not start or flag in differing):
            settings = {
                **best.settings,
                flag: next(each for each in self._switches[flag] if each != best.settings[flag]),
            }
            rate = self.rate(model, task, settings)
            if rate > _CLEAR_WIN * best.rate and task.context is not None and not task.is_long:
                # A pass of decode is so short that one stall decides it, so the holder gets a second chance.
                best = best._replace(rate=max(best.rate, self.rate(model, task, best.settings)))
            if rate > _CLEAR_WIN * best.rate:
                best = Trial(settings, rate)
        if task.is_long and self._flags >= _BYTE_CACHE.keys():
            # 8-bit values need flash attention. 8-bit keys alone do not.
            flash = best.settings[_FLASH_ATTENTION] == self._switches[_FLASH_ATTENTION][0]
            settings = {**best.settings, **(_BYTE_CACHE if flash else {"-ctk": _BYTE_CACHE["-ctk"]})}
            try:
                rate = self.rate(model, task, settings)
            except CastrefError as error:  # a build refuses heads that are not whole blocks
                print(f"an 8-bit KV cache is left out: {error}", file=sys.stderr)
            else:
                best = Trial(settings, rate) if rate > _CLEAR_WIN * best.rate else best
        return best

    def _run(self, program: str, *arguments: object, variables: Settings | None = None) -> str:
        command = [str(word) for word in (self._folder / program, *arguments)]
        environment = {**os.environ, **(variables or {})}
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment, check=False)
        if done.returncode:
            last_words = (done.stderr.strip() or "no message").splitlines()[-1]
            raise CastrefError(f"{self.name} failed ({last_words}); to see why, run {' '.join(command)}")
        return done.stdout
