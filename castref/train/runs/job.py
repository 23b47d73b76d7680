"""What `cast` and `pretrain` share: their options, the checks before any work, and the scoring of the result."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from castref.conversion import save
from castref.data.corpus import Sources, open_corpora
from castref.data.scoring import DEFAULT_CONTEXT, score_windows, text_windows
from castref.data.sequences import Text
from castref.devices import choose_device
from castref.model import Model
from castref.mpi import world_of
from castref.text.tokenizer import Tokenizer
from castref.train.ops.choice import open_ops
from castref.train.runs.log import Log
from castref.train.runs.resume import ResumeFile, locked
from castref.train.runs.stopping import sigterm_as_interrupt
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.sources import Source, open_checkpoint
from castref_engine.errors import CastrefError, check_choice, check_integer, check_number

HELD_OUT_TOKENS = 8192


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    data: Sources | None = None
    column: str | None = None
    tokens: int | None = None
    gate: str | None = None
    rank: int | None = None
    lr: float | None = None
    dtype: str | None = None
    eval_text: Sources | None = None
    log: Source | None = None
    seed: int = 0
    resume: bool = False
    context: int | None = None
    device: str = "auto"
    threads: int | None = None
    comm: Any = None  # an mpi4py communicator, whose ranks share each step
    active_experts: int | None = None
    progress: bool = False

    def __post_init__(self) -> None:
        check_integer("seed", self.seed, 0)
        for name, low, high in (("tokens", 0, 1 << 44), ("context", 2, 1 << 24), ("rank", 1, 1 << 17)):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), low, high)
        check_number("lr", self.lr or 0, 0, 1e6)
        check_choice("gate", self.gate or "standard", ("standard", "lopa"))
        if self.rank is not None and self.gate != "lopa":
            raise CastrefError("a rank belongs to a LoPA gate; add --gate lopa")

    def lopa_rank(self, d_model: int) -> int:
        check_integer("rank", rank := self.rank or max(1, d_model // 8), 1, d_model)
        return rank


@contextmanager
def sole_run(out: Source, options: TrainingOptions) -> Iterator[None]:
    """Surrounds a whole run. No other may start with the same ``out``, and SIGTERM saves it as Ctrl-C does."""
    world, refusal = world_of(options.comm), None
    with sigterm_as_interrupt(), ExitStack() as stack:
        try:
            if world.rank == 0:
                stack.enter_context(locked(out))
        except CastrefError as error:
            refusal = error
        if refusal := world.first(refusal):
            raise refusal
        yield


Asked = TypeVar("Asked", bound=TrainingOptions)


class Job(Generic[Asked]):
    path: Path  # of the result

    def __init__(self, options: Asked, *outputs: Source | None) -> None:
        self.options, self.world = options, world_of(options.comm)
        texts = (options.data, options.eval_text)
        self.data, self._eval_corpus = open_corpora(*texts, column=options.column, ranks=self.world.size)
        for target in (Path(out).expanduser() for out in outputs if out is not None):
            if target.exists() and any(map(target.samefile, self.data.files + self._eval_corpus.files)):
                raise CastrefError(f"writing {target} would replace text that is being read; give another name")
        self.writes = self.world.rank == 0  # and speaks
        self.shown, self.threads = options.progress and self.writes, options.threads or self.world.cores()
        self.ops = open_ops(choose_device(options.device, options.threads, self.world), self.threads)
        self.world.agree({"devices": self.ops.device})
        self.held_out: list[np.ndarray] = []

    def say(self, message: str) -> None:
        if self.shown:
            print(message, file=sys.stderr, flush=True)

    def hold_out(self, text: Text, tokenizer: Tokenizer, max_context: int) -> str:
        """Set the windows that the result is scored on, unless a resume file gave them, and describe them."""
        if self.options.eval_text is None:
            self.held_out = self.held_out or list(text.held_out())
            return text.description
        context = min(DEFAULT_CONTEXT, max_context)
        self.held_out = list(text_windows(tokenizer, self._eval_corpus, context, HELD_OUT_TOKENS, marked=True))
        return str(self._eval_corpus)

    def score(self) -> dict[str, Any]:
        """Score the written file on the held-out windows, through the decoder that will run it."""
        self.ops.release()
        scored = {}
        if self.writes:
            scored = score_windows(self.open_model(open_checkpoint(self.path)).decoder, self.held_out)
        return self.world.first(scored) | {"device": self.ops.device}

    def open_model(self, checkpoint: Checkpoint) -> Model:
        return Model(checkpoint, self.ops.device, self.threads if self.world.size > 1 else self.options.threads)

    def open_records(self, other: Path | None = None) -> tuple[ResumeFile, Log]:
        file = ResumeFile(self.path, self.options.resume, self.world)
        return file, Log(self.options.log if self.writes else None, self.path, other)

    def write(self, path: Path, checkpoint: Checkpoint) -> int:
        return self.world.first(save(path, checkpoint, self.shown) if self.writes else 0)
