"""What surrounds every run of `cast` or `pretrain`: its options, its lock, its device, its store and its log."""

import errno
import secrets
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import BaseFileLock, FileLock, Timeout
from threadpoolctl import threadpool_limits

from castref.conversion import save
from castref.data.corpus import Corpus, Sources, open_corpora
from castref.data.scoring import DEFAULT_CONTEXT, text_sequences
from castref.data.sequences import Text
from castref.devices import choose_device
from castref.model import Model
from castref.mpi import world_of
from castref.progress import Progress
from castref.quality import OWN_TEXT
from castref.text.tokenizer import Tokenizer
from castref.train.log import Log
from castref.train.ops.choice import open_ops
from castref.train.ops.plain import Ops
from castref.train.signals import sigterm_as_interrupt
from castref.train.store import Store
from castref.train.trainer import DeadEndError
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.sources import Source, output_path
from castref_engine.errors import CastrefError, CastrefWarning, check_choice, check_integer, check_number
from castref_engine.world import World

HELD_OUT_TOKENS = 8192


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The keywords that `cast` and `pretrain` share."""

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
    force: bool = False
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


class HeldOut(NamedTuple):
    """The sequences that a result is evaluated on."""

    sequences: list[np.ndarray]
    name: str  # for the user
    description: str  # for a file that may be shared, so with no path


@dataclass(frozen=True)
class Run:
    """The surroundings that every stage works in."""

    out: Path
    force: bool
    world: World
    ops: Ops
    threads: int | None  # of a decoder
    data: Corpus
    eval_data: Corpus | None
    store: Store
    log: Log
    progress: Progress

    def open_model(self, checkpoint: Checkpoint) -> Model:
        return Model(checkpoint, self.ops.device, self.threads)

    def check_outputs(self, names: list[Source], models: list[Path], size: int) -> list[Path]:
        """Check that these files can be written, ``size`` bytes in all, without harm to any file of the run."""
        read = self.data.files + (self.eval_data.files if self.eval_data else [])
        paths, taken = [], {path.resolve() for path in (self.store.path, self.log.path) if path}
        for name in names:
            path = output_path(name, None, size, self.force)
            for model in models:
                output_path(name, model, 0, self.force)
            if path.exists() and any(map(path.samefile, read)):
                raise CastrefError(f"writing {path} would replace text that is being read; give another name")
            if path.resolve() in taken:
                raise CastrefError(f"this run would write {path} twice; give each file a name of its own")
            taken.add(path.resolve())
            paths.append(path)
        return paths

    def write(self, path: Path, checkpoint: Checkpoint) -> int:
        """Write a cast file on the first rank. Returns its size."""
        size = 0
        if self.world.rank == 0:
            output_path(path, None, 0, self.force)  # a file may have come there while the run went on
            size = save(path, checkpoint, self.progress.shown)
        return self.world.first(size)

    def held_out_count(self, length: int, share: float = 1.0) -> int:
        """How many sequences of the training text to hold out."""
        return 0 if self.eval_data else max(1, int(HELD_OUT_TOKENS * share) // length)

    def held_out(self, text: Text, tokenizer: Tokenizer, max_context: int) -> HeldOut:
        """The start of ``--eval-text``, or else what the training text holds out, which the store keeps."""
        if self.eval_data is None:
            if not self.store.has_stage("held_out"):
                self.store.put_sequences("held_out", text.held_out())
            return HeldOut(self.store.sequences("held_out"), text.description, text.description)
        lengths = {"context": min(DEFAULT_CONTEXT, max_context), "conversation_context": max_context}
        sequences = list(
            text_sequences(tokenizer, self.eval_data, max_tokens=HELD_OUT_TOKENS, loss_mask=True, **lengths)
        )
        return HeldOut(sequences, str(self.eval_data), OWN_TEXT)


@contextmanager
def open_store(out: Source, options: RunOptions) -> Iterator[Store]:
    """Surrounds a whole run. No other may start with the same ``out``, and one that stops keeps its finished work."""
    world, path, refusal = world_of(options.comm), output_path(out, None, 0, options.force), None
    with sigterm_as_interrupt(), ExitStack() as stack:
        try:
            if world.rank == 0:
                stack.enter_context(locked(path))
        except CastrefError as error:
            refusal = error
        if refusal := world.first(refusal):
            raise refusal
        store = Store(path, options.resume, world)
        try:
            yield store
        except KeyboardInterrupt:
            store.save()
            if store.path.exists():
                Progress(options.progress and world.rank == 0).say(
                    f"stopped; the same command with --resume goes on from {store.path}"
                )
            raise
        except Exception as error:
            has_trained = store.has_stage("train") or store.has_stage("trained")
            if (isinstance(error, DeadEndError) and not has_trained) or (store.is_empty and not options.resume):
                store.remove()  # it would only stand in the way of the next run
            else:
                with suppress(CastrefError):  # such as a full disk, which must not hide the first error
                    store.save()
            raise


@contextmanager
def open_run(out: Source, options: RunOptions, store: Store) -> Iterator[Run]:
    world = world_of(options.comm)
    data, eval_data = open_corpora(options.data, options.eval_text, column=options.column, ranks=world.size)
    threads = options.threads or world.cores()
    ops = open_ops(choose_device(options.device, options.threads, world), threads)
    world.agree({"devices": ops.device})
    with threadpool_limits(threads, "blas"), Progress(options.progress and world.rank == 0) as progress:
        yield Run(
            out=Path(out).expanduser(),
            force=options.force,
            world=world,
            ops=ops,
            threads=threads if world.size > 1 else options.threads,
            data=data,
            eval_data=None if options.eval_text is None else eval_data,
            store=store,
            log=Log(options.log, store.path, writes=world.rank == 0),
            progress=progress,
        )


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other runs from ``path`` and its resume file. The system frees the lock when its process dies."""
    name = f".{path.name[:200]}.lock"
    if not (lock := _try_lock(path.with_name(name))):
        # A file system with no locks may answer as if one were held, so a name that no other run has is tried.
        spare = path.with_name(f"{name}{secrets.token_hex(8)}")
        if works := _try_lock(spare):
            works.release()
        spare.unlink(missing_ok=True)
        if works:
            raise CastrefError(f"another run is writing {path}; wait for it, stop it, or give another --out")
        message = f"the file system of {path} has no locks, so start no other run to the same --out"
        warnings.warn(message, CastrefWarning, stacklevel=3)
    try:
        yield
    finally:
        with suppress(OSError):  # while it is held, or it could be the next run's
            path.with_name(name).unlink()
        if lock:
            lock.release()


def _try_lock(path: Path) -> BaseFileLock | None:
    lock = FileLock(path, timeout=0)
    try:
        lock.acquire()
    except (Timeout, NotImplementedError):
        return None
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL):
            raise
        return None
    return lock
