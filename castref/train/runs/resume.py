"""The file beside an unfinished run's output, from which it can go on."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from castref.train.network.split import Split
from castref.train.ops.activations import Array
from castref.train.ops.plain import Ops
from castref.train.steps.trainer import Trainer
from castref_engine.checkpoint.tensorfile import Layout, TensorFile, remove_partial_files, write_tensors
from castref_engine.errors import CastrefError
from castref_engine.world import World

RESUME_VERSION = 1
_KEY = "castref_resume"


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

    def _read_state(self) -> dict[str, Any]:
        try:
            metadata = TensorFile(self.path).metadata
        except CastrefError as error:
            raise CastrefError(f"{error}; delete it to start over") from None
        try:
            state = json.loads(metadata[_KEY])
            if state["version"] > RESUME_VERSION:
                raise CastrefError(f"{self.path} has version {state['version']}; upgrade castref to resume it")
            return {"settings": dict(state["settings"]), "done": int(state["done"]), "l1": float(state["l1"])}
        except CastrefError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise CastrefError(f"{self.path} is damaged ({error!r}); delete it to start over") from None

    @property
    def tokens(self) -> int | None:
        """The budget of the run that is being resumed."""
        return self._state and self._state["settings"].get("tokens")  # type: ignore[return-value]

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
            file = TensorFile(self.path)
            for name, array in trainer.arrays.items():
                split = trainer.split if name in trainer.split_arrays else None
                if file.layout(name) != (array.dtype, (split.whole_length(array),) if split else array.shape):
                    raise CastrefError(f"{self.path} is damaged ({name} has the wrong size); delete it to start over")
                array[:] = trainer.student.ops.xp.asarray(self._read_part(name, split) if split else file.read(name))
            trainer.done, trainer.l1 = self._state["done"], self._state["l1"]
            trainer.student.parameters.refresh(len(trainer.arrays["values"]))

    def _read_part(self, name: str, split: Split) -> np.ndarray:
        """This rank's part of an array, without reading the rest."""
        with safe_open(self.path, "np") as file:
            whole = file.get_slice(name)
            own = [whole[split.own_span]] if split.own else []
            return np.concatenate([*own, whole[split.whole_size :]])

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
        file = TensorFile(self.path)
        return {name: file.read(name) for name in file.names}, self._state["done"]

    def remove(self) -> None:
        if not self._world.rank:
            self.path.unlink(missing_ok=True)
            remove_partial_files(self.path)
