"""The file beside an unfinished run's output, from which it can go on."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from castref.train.network.split import Split
from castref.train.ops.activations import Array
from castref.train.ops.plain import Ops
from castref.train.steps.trainer import Trainer
from castref_engine.checkpoint.sources import Source, output_path
from castref_engine.checkpoint.tensorfile import Layout, TensorFile, remove_partial_files, write_tensors
from castref_engine.config import ModelConfig
from castref_engine.errors import CastrefError
from castref_engine.world import World

RESUME_VERSION = 2  # in version 1 a light cast kept a checksum among its arrays, which its reader demands
_KEY = "castref_resume"


@contextmanager
def locked(out: Source) -> Iterator[None]:
    """Keep other runs from ``out`` and its resume file. The system frees the lock when its process dies."""
    path = output_path(out, None, 0)
    lock = FileLock(path.with_name(f".{path.name[:200]}.lock"), timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise CastrefError(f"another run is writing {path}; wait for it, stop it, or give another --out") from None
    try:
        yield
    finally:
        with suppress(OSError):  # while it is held, or it could be the next run's
            Path(lock.lock_file).unlink()
        lock.release()


class ResumeFile:
    def __init__(self, out: Path, resume: bool, world: World) -> None:
        """Refuses to start over an unfinished run, or to resume one that is not there. The first rank writes."""
        self.path, self._world = out.with_name(out.name + ".resume"), world
        self._settings: dict[str, Any] = {}
        self._state: dict[str, Any] | None = None
        if not resume and self.path.exists():
            raise CastrefError(
                f"{self.path} holds an unfinished run; add --resume to go on, or delete it to start over"
            )
        if resume:
            if not self.path.exists():
                raise CastrefError(f"there is no {self.path} to resume from; leave out --resume to start")
            self._state = self._read_state()

    def _open(self) -> TensorFile:
        return TensorFile(self.path, cure="delete it to start over")

    def _read_state(self) -> dict[str, Any]:
        file = self._open()
        try:
            state = json.loads(file.metadata[_KEY])
            if state["version"] > RESUME_VERSION:
                raise CastrefError(f"{self.path} has version {state['version']}; upgrade castref to resume it")
            settings = dict(state["settings"])
            if "shape" in settings:  # an earlier release wrote fewer of the config's fields
                settings["shape"] = json.loads(json.dumps(ModelConfig.from_dict(settings["shape"]).to_dict()))
            return {"settings": settings, "done": int(state["done"]), "l1": float(state["l1"])}
        except CastrefError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise file.damaged(repr(error)) from None

    @property
    def tokens(self) -> int | None:
        """The budget of the run that is being resumed."""
        return self._state and self._state["settings"].get("tokens")  # type: ignore[return-value]

    @property
    def activation(self) -> str | None:
        """That of the recipe of the run that is being resumed."""
        recipe = self._state and self._state["settings"].get("recipe")
        return recipe.get("activation") if isinstance(recipe, dict) else None

    def bind(self, settings: dict[str, Any]) -> None:
        """Record the settings that the result depends on. A resumed run's must not have changed."""
        self._settings = json.loads(json.dumps(settings))
        self._world.agree(self._settings)  # which also keeps the first rank from writing before the others have looked
        for key, value in self._settings.items() if self._state else ():
            if self._state and (before := self._state["settings"].get(key)) != value:
                raise CastrefError(
                    f"the unfinished run has another {key} ({before}, not {value}); "
                    f"repeat its settings, or delete {self.path} to start over"
                )

    def restore(self, trainer: Trainer) -> None:
        if self._state is None:
            self.save(trainer)
        elif self._state["done"]:
            file = self._open()
            for name, array in trainer.arrays.items():
                split = trainer.split if name in trainer.split_arrays else None
                if file.layout(name) != (array.dtype, (split.whole_length(array),) if split else array.shape):
                    raise file.damaged(f"{name} has the wrong size")
                array[:] = trainer.student.ops.xp.asarray(_read_part(file, name, split) if split else file.read(name))
            trainer.done, trainer.l1 = self._state["done"], self._state["l1"]
            trainer.student.parameters.refresh(len(trainer.arrays["values"]))

    def save(self, trainer: Trainer) -> None:
        """Every rank of a split trainer must call this. The file has whole arrays, so any number can resume it."""
        arrays = trainer.arrays if trainer.done else {}  # before the first step, the source has it all
        if trainer.split and trainer.done:
            for name in trainer.split_arrays:
                arrays[name] = trainer.split.gather(arrays[name], wanted=self._world.rank == 0)
        self.write(arrays, trainer.student.ops, trainer.done, trainer.l1)
        if trainer.split:
            self._world.gather(None)  # or a rank that stops next could end the job while the first still writes

    def write(self, arrays: Mapping[str, Array], ops: Ops, done: int, l1: float = 0.0) -> None:
        """Replace the file with one that holds these arrays, from after so many steps."""
        if self._world.rank:
            return
        layouts = {name: Layout(np.dtype(array.dtype), array.shape) for name, array in arrays.items()}
        state = {"version": RESUME_VERSION, "settings": self._settings, "done": done, "l1": l1}
        write_tensors(self.path, layouts, lambda name: ops.to_host(arrays[name]), {_KEY: json.dumps(state)})

    def read(self) -> tuple[dict[str, np.ndarray], int]:
        """The arrays and the steps that `write` last wrote; none, unless the run is being resumed."""
        if self._state is None:
            return {}, 0
        file = self._open()
        return {name: file.read(name) for name in file.names}, self._state["done"]

    def remove(self) -> None:
        if not self._world.rank:
            self.path.unlink(missing_ok=True)
            remove_partial_files(self.path)


def _read_part(file: TensorFile, name: str, split: Split) -> np.ndarray:
    """This rank's part of an array. The rest is read for the checksum, but never held."""
    file.verify(name)
    return np.concatenate([file.read_span(name, span) for span in (split.own_span, slice(split.whole_size, None))])
