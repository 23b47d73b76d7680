"""The store keeps each stage's results in a file beside the run's output, so that a stopped run can go on."""

import json
import time
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from castref.data.sequences import Sequences
from castref.train.resume_file import ResumeFile, as_array, damaged, write_resume_file
from castref.train.trainer import Trainer
from castref_engine.checkpoint.base import Checkpoint, Tensor
from castref_engine.checkpoint.castfile import layouts_of, stored_arrays, stored_tensor
from castref_engine.checkpoint.tensorfile import Layout, remove_partial_files
from castref_engine.errors import CastrefError
from castref_engine.world import World

SAVE_SECONDS = 120.0


class Store:
    """Arrays named ``STAGE.NAME``. They change only when a piece of work is whole, so any moment is right to save.

    Every rank holds the same, and the first writes.
    """

    def __init__(self, out: Path, resume: bool, world: World) -> None:
        """Refuses to start over an unfinished run, or to resume one that is not there."""
        self.path, self._world = out.with_name(out.name + ".resume"), world
        self.resumed: dict[str, Any] = {}  # the settings of the run that is being resumed
        self.settings: dict[str, Any] = {}
        self._arrays: dict[str, np.ndarray | None] = {}  # None for one that is in the file and was not read
        self._saved, self._saved_at = self._arrays, time.monotonic()
        file = ResumeFile(self.path) if self.path.exists() else None
        if file and resume:
            self.resumed = file.settings
            self._saved = self._arrays = dict.fromkeys(file.names)
        elif resume:
            raise CastrefError(f"there is no {self.path} to resume from; leave out --resume to start")
        elif file and file.names:
            raise CastrefError(
                f"{self.path} holds an unfinished run; add --resume to go on, or delete it to start over"
            )

    def bind(self, settings: Mapping[str, Any]) -> None:
        """Add settings that the result depends on. Those of a resumed run must not have changed."""
        settings = json.loads(json.dumps(settings))
        self._world.agree(settings)  # which also keeps the first rank from writing before the others have looked
        for key, value in settings.items():
            if (before := self.resumed.get(key, value)) != value:
                raise CastrefError(
                    f"the unfinished run has another {_difference(key, before, value)}; "
                    f"repeat its settings, or delete {self.path} to start over"
                )
        self.settings |= settings
        if not self._arrays:  # so that a run which is stopped at once can be resumed too
            self._write({}, {})

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def has_stage(self, stage: str) -> bool:
        return any(name.startswith(f"{stage}.") for name in self._arrays)

    def put(self, stage: str, values: Mapping[str, Tensor | float | str], replacing: Collection[str] = ()) -> None:
        """Add results, which must not change afterwards, and drop the stages that they replace. Saves now and then."""
        arrays = {name: array for name, array in self._arrays.items() if name.partition(".")[0] not in replacing}
        for name, value in values.items():
            arrays |= stored_arrays(f"{stage}.{name}", value if isinstance(value, Tensor) else as_array(value))
        self._arrays = arrays  # one assignment, which Ctrl-C cannot split
        if self.is_due:
            self.save()

    def array(self, name: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
        if name not in self._arrays:
            raise damaged(self.path, name)
        if (array := self._arrays[name]) is None:
            array = self._arrays[name] = ResumeFile(self.path).read(name)
        if shape not in (None, array.shape):
            raise damaged(self.path, name)
        return array

    def number(self, name: str) -> float:
        return float(self.array(name, (1,))[0])

    def text(self, name: str) -> str:
        return self.array(name).tobytes().decode(errors="replace")

    def tensors(self, stage: str, like: Checkpoint, names: Iterable[str]) -> dict[str, Tensor]:
        """A stage's tensors of those names, in the formats of ``like``."""
        layouts = layouts_of(like)

        def read(name: str) -> np.ndarray:
            return self.array(f"{stage}.{name}", layouts[name].shape)

        return {name: stored_tensor(like, name, read) for name in names}

    def put_sequences(self, stage: str, sequences: Sequences) -> None:
        lengths = np.array([len(sequence) for sequence in sequences], np.float64)
        self.put(stage, {"tokens": np.concatenate([np.zeros(0), *sequences]), "lengths": lengths})

    def sequences(self, stage: str) -> list[np.ndarray]:
        """What `put_sequences` was last given for that stage, or none."""
        if not self.has_stage(stage):
            return []
        ends = self.array(f"{stage}.lengths").cumsum().astype(np.int64)
        return np.split(self.array(f"{stage}.tokens").astype(np.int64), ends)[:-1]

    def restore_trainer(self, stage: str, trainer: Trainer) -> None:
        """Put a trainer where `save_trainer` left that stage's, if it saved one."""
        if f"{stage}.done" not in self:
            return
        file, weights = ResumeFile(self.path), trainer.weights
        for key, array in trainer.state.items():
            name, split = f"{stage}.{key}", weights.split if key in weights.split_state else None
            if file.layout(name) != (array.dtype, (split.whole_length(array),) if split else array.shape):
                raise damaged(self.path, name)
            array[:] = trainer.student.ops.xp.asarray(file.read_part(name, split) if split else file.read(name))
        trainer.done, trainer.l1 = int(self.number(f"{stage}.done")), self.number(f"{stage}.l1")
        weights.restored()

    def save_trainer(self, stage: str, trainer: Trainer) -> None:
        """Save now, with a trainer's state, which is too large to copy. If ranks split it, all must call this.

        The file has whole arrays, so any number of ranks can resume it.
        """
        weights, to_host = trainer.weights, trainer.student.ops.to_host
        state = trainer.state | {"done": as_array(trainer.done), "l1": as_array(trainer.l1)}
        if weights.split:
            state |= {key: weights.split.gather(state[key], wanted=not self._world.rank) for key in weights.split_state}
        live = {f"{stage}.{key}": array for key, array in state.items()}
        self._write(self._arrays, live, to_host)
        self._saved = self._arrays = self._arrays | dict.fromkeys(live)
        if weights.split:
            self._world.gather(None)  # or a rank that stops next could end the job while the first still writes

    @property
    def is_due(self) -> bool:
        """Whether the last save was long ago."""
        return time.monotonic() - self._saved_at > SAVE_SECONDS

    @property
    def is_empty(self) -> bool:
        return not self._arrays

    def save(self) -> None:
        if (arrays := self._arrays) is not self._saved:
            self._write(arrays, {})
            self._saved = arrays

    def _write(self, arrays: Mapping[str, np.ndarray | None], live: Mapping[str, Any], to_host: Any = None) -> None:
        """Replace the file. ``live`` arrays may be on a device; those that were never read are copied from it."""
        held = {name: array for name, array in arrays.items() if array is not None} | dict(live)

        def produce(name: str) -> np.ndarray:
            if name not in held:
                return ResumeFile(self.path).read(name)  # and closed again, or Windows could not replace it
            return to_host(live[name]) if name in live else held[name]

        if self._world.rank == 0:
            layouts = {name: Layout(np.dtype(array.dtype), array.shape) for name, array in held.items()}
            layouts |= {name: ResumeFile(self.path).layout(name) for name in arrays if name not in held}
            write_resume_file(self.path, self.resumed | self.settings, layouts, produce)
        self._saved_at = time.monotonic()

    def remove(self) -> None:
        if self._world.rank == 0:
            self.path.unlink(missing_ok=True)
            remove_partial_files(self.path)


def _difference(key: str, before: Any, now: Any) -> str:
    """Names a setting that has changed. Of a recipe or a config, it names the first field that has."""
    if isinstance(before, dict) and isinstance(now, dict):
        field = next(field for field in before | now if before.get(field, ...) != now.get(field, ...))
        return f"{key} (with the {field} {before.get(field)}, not {now.get(field)})"
    return f"{key} ({before}, not {now})"
