"""What a light cast has finished so far, and the saving of that for a resumed run."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from castref.train.ops.plain import Ops
from castref.train.runs import loop
from castref.train.runs.resume import ResumeFile
from castref_engine.checkpoint.base import Checkpoint, Tensor
from castref_engine.checkpoint.castfile import layouts_of, stored_arrays, stored_tensor
from castref_engine.errors import CastrefError


class DeadEndError(CastrefError):
    """A failure whose cure is another setting, so that the run can never be resumed."""


class State:
    """Named host arrays, which change only when a piece of work is whole. So it can be saved at any moment."""

    def __init__(self, file: ResumeFile, ops: Ops) -> None:
        self._file, self._ops = file, ops
        self._saved_at = time.monotonic()

    @cached_property
    def _whole(self) -> tuple[dict[str, np.ndarray], int]:
        """The arrays and the tuning steps, which one assignment replaces together. The first use reads the file."""
        return self._file.read()

    @property
    def steps(self) -> int:
        return self._whole[1]

    def __contains__(self, name: str) -> bool:
        return name in self._whole[0]

    def get(self, name: str, shape: tuple[int, ...], dtype: type | np.dtype = np.float32) -> np.ndarray:
        """An array that was added. -1 in its shape stands for any length."""
        array = self._whole[0].get(name, np.zeros(()))
        fits = array.ndim == len(shape) and all(
            want in (-1, have) for want, have in zip(shape, array.shape, strict=True)
        )
        if not fits or array.dtype != dtype:
            raise CastrefError(f"{self._file.path} is damaged ({name} has the wrong size); delete it to start over")
        return array

    def number(self, name: str) -> float:
        return float(self.get(name, (1,))[0])

    def tensors(self, like: Checkpoint, names: Iterable[str]) -> dict[str, Tensor]:
        """Tensors that were added, as that checkpoint stores them."""
        layouts = layouts_of(like)

        def read(name: str) -> np.ndarray:
            return self.get(name, layouts[name].shape, layouts[name].dtype)

        return {name: stored_tensor(like, name, read) for name in names}

    def add(self, values: Mapping[str, Tensor | float], steps: int = 0) -> None:
        """Add the results of a piece of work, which must not change afterwards. Saves now and then."""
        arrays = dict(self._whole[0])
        for name, value in values.items():
            arrays |= stored_arrays(name, value if isinstance(value, Tensor) else np.array([value], np.float32))
        self._whole = arrays, steps or self.steps
        if time.monotonic() - self._saved_at > loop.SAVE_SECONDS:
            self.save()

    @contextmanager
    def kept_if_stopped(self, say: Callable[[str], None]) -> Iterator[None]:
        """Save what a resumed run can use, and leave no other file to stand in the way of the next run."""
        try:
            yield
        except DeadEndError:
            self._file.remove()
            raise
        except (KeyboardInterrupt, MemoryError):
            if self._whole[0]:
                self.save()
                say(f"stopped; the same command with --resume goes on from {self._file.path}")
            raise

    def save(self) -> None:
        arrays, steps = self._whole
        self._file.write(arrays, self._ops, steps)
        self._saved_at = time.monotonic()
