"""The folder of a comparison: the peers' files of one model, and results that are slow to compute again."""

import hashlib
import json
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from gguf_twin import header_bytes, read_twin, write_twin
from peer_builds import Build

from castref.casting.budget import CALIBRATION_TOKENS
from castref.casting.teachers import fingerprint
from castref.data.prompts import PROMPTS
from castref.data.sequences import SampledText
from castref.model import Model
from castref.train.planning import LENGTH
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.errors import CastrefError


class PeerFormat(NamedTuple):
    type: str  # llama-quantize's name for it
    calibrated: bool = False  # whether it is rounded with an importance matrix
    head: str | None = None  # by default the build chooses, by the model's width


FORMATS = {
    "Q8_0": PeerFormat("Q8_0"),
    "Q4_0": PeerFormat("Q4_0"),
    "Q4_0-head8": PeerFormat("Q4_0", head="q8_0"),
    "IQ4_NL": PeerFormat("IQ4_NL", calibrated=True),
    "IQ4_XS": PeerFormat("IQ4_XS", calibrated=True),
    "Q4_K_M": PeerFormat("Q4_K_M", calibrated=True),
}


@cache
def checksum(path: Path) -> str:
    """The file's size and digest."""
    with path.open("rb") as file:
        return f"{path.stat().st_size}-{hashlib.file_digest(file, 'sha256').hexdigest()}"


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class Folder:
    """Every name holds a digest of what its contents depend on, so nothing stale is taken for new."""

    def __init__(
        self, root: Path, source: Checkpoint, builds: Sequence[Build], calibration: Path | None, threads: int
    ) -> None:
        self._source = source
        self._builds = builds
        self._calibration = calibration
        self._threads = threads
        self._files = root / f"model-{_digest(fingerprint(source))}"
        self._results = root / "results"
        for folder in (self._files, self._results):
            folder.mkdir(parents=True, exist_ok=True)

    def remembered(self, kind: str, key: object, compute: Callable[[], Any] | None) -> Any:
        """The result that is kept under the key, or else the one computed now. None if neither is to be had."""
        path = self._results / f"{kind}-{_digest(key)}.json"
        if compute is not None:
            _make(path, lambda out: out.write_text(json.dumps(compute())))
        return json.loads(path.read_text()) if path.exists() else None

    def path(self, build: Build, format: str) -> Path:
        """Where a build's file in one of `FORMATS` goes. Each build rounds its own, since their choices differ."""
        calibration = f"-{self._calibration_name}" if FORMATS[format].calibrated else ""
        return self._files / f"{build.checksum}-{format}{calibration}.gguf"

    def prepare(self, build: Build, format: str) -> Path:
        def quantise(out: Path) -> None:
            spec, options = FORMATS[format], []
            if spec.calibrated:
                options += ["--imatrix", str(self.importance())]
            if spec.head:
                options += ["--output-tensor-type", spec.head, "--token-embedding-type", spec.head]
            say(f"quantising {format} with {build.name}")
            build.quantise(self._twin(), out, spec.type, *options)

        return _make(self.path(build, format), quantise)

    def importance(self) -> Path:
        """The importance matrix that all builds share. It is measured on Q8_0, which runs faster than BF16."""

        def measure(out: Path) -> None:
            build = next((build for build in self._builds if build.has("llama-imatrix")), None)
            if build is None:
                raise CastrefError("no build has llama-imatrix; add one that has, or leave out the calibrated formats")
            text = self._calibration or _make(self._files / "sampled.txt", self._sample)
            model = self.prepare(build, "Q8_0")
            say(f"measuring the importance matrix with {build.name}")
            build.measure_importance(model, text, out)

        return _make(self._files / f"importance-{self._calibration_name}.dat", measure)

    def weight_bytes(self, path: Path) -> int:
        """The bytes of a peer's tensors, to within a kilobyte. A token reads all, since the head is the embedding."""
        return path.stat().st_size - self.remembered("header", self._files.name, lambda: header_bytes(self._twin()))

    @contextmanager
    def dequantised(self, build: Build, path: Path) -> Iterator[Checkpoint]:
        """The weights of a peer's file, exactly, as a castref model in f32."""
        with tempfile.TemporaryDirectory(dir=self._files) as scratch:
            plain = Path(scratch) / "f32.gguf"
            build.dequantise(path, plain)
            yield read_twin(self._source, plain)

    @cached_property
    def _calibration_name(self) -> str:
        return "sampled" if self._calibration is None else _digest(checksum(self._calibration))

    def _twin(self) -> Path:
        return _make(self._files / "BF16.gguf", lambda out: write_twin(self._source, out))

    def _sample(self, out: Path) -> None:
        """Write the text that a light cast calibrates on by default, with its special tokens by name."""
        say(f"sampling {CALIBRATION_TOKENS['cpu']:,} tokens of calibration text")
        model, count = Model(self._source, "cpu", self._threads), CALIBRATION_TOKENS["cpu"] // LENGTH
        sequences = SampledText(model, LENGTH, count, 0, seed=0, prompts=PROMPTS).sequences(0, count)
        texts = [b"".join(map(model.tokenizer.token_bytes, sequence.tolist())) for sequence in sequences]
        out.write_text("\n".join(text.decode(errors="ignore") for text in texts), encoding="utf-8")


def _digest(key: object) -> str:
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:12]


def _make(path: Path, write: Callable[[Path], object]) -> Path:
    """Write the file unless it exists. A run that is stopped halfway leaves none."""
    if not path.exists():
        partial = path.with_name(f"partial-{path.name}")
        write(partial)
        partial.replace(path)
    return path
