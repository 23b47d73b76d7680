"""The resume file, in every version that castref has written. docs/format.md specifies it."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from castref.train.network.split import Split
from castref_engine.checkpoint.tensorfile import Layout, TensorFile, write_tensors
from castref_engine.config import ModelConfig
from castref_engine.errors import CastrefError

RESUME_VERSION = 3
_KEY = "castref_resume"
_CURE = "delete it to start over"
_CONFIGS = ("shape", "config")  # settings that hold a model's config, to which later releases add fields

# The names in version 3 of a light cast's arrays in version 2. Any others are its quantised tensors.
_LIGHT_NAMES = {name: f"tune.{name}" for name in ("offsets", "mean", "square", "level")}
_LIGHT_NAMES |= {"first_level": "thresholds.level", "read": "thresholds.density", "format": "format.name"}
_LIGHT_NAMES |= {f"worth.{site}": f"importance.fisher.{site}" for site in "AOXGP"}
_LIGHT_NAMES |= {f"energy.{site}": f"importance.mean_square.{site}" for site in "AOXGP"}


class ResumeFile:
    """An open resume file. Its arrays have the names of the present version, ``STAGE.NAME``, whichever it has."""

    def __init__(self, path: Path) -> None:
        self._file = file = TensorFile(path, cure=_CURE)
        self._stored_names = {name: name for name in file.names}
        self._converted: dict[str, np.ndarray] = {}  # what an earlier version kept in another form
        try:
            header = json.loads(file.metadata[_KEY])
            if header["version"] > RESUME_VERSION:
                raise CastrefError(f"{path} has version {header['version']}; upgrade castref to resume it")
            self.settings: dict[str, Any] = dict(header["settings"])
            for key in self.settings.keys() & _CONFIGS:
                self.settings[key] = json.loads(json.dumps(ModelConfig.from_dict(self.settings[key]).to_dict()))
            if header["version"] < 3:
                self._migrate(int(header["done"]), float(header["l1"]))
        except CastrefError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise file.damaged(repr(error)) from None

    def _migrate(self, done: int, l1: float) -> None:
        """Versions 1 and 2 had no stages: they held one trainer's arrays, or all the work of a light cast."""
        light = "gain_rate" in self.settings.get("recipe", {})
        if done:
            stage = "tune" if light else "train"
            self._converted |= {f"{stage}.done": as_array(done), f"{stage}.l1": as_array(l1)}
        if not light:
            self._stored_names = {f"train.{name}": name for name in self._file.names}
            return
        texts = {"text", "held_out"}.intersection(self._file.names)
        others = [name for name in self._file.names if name not in texts]
        self._stored_names = {_LIGHT_NAMES.get(name, f"quantise.{name}"): name for name in others}
        for name in texts:
            tokens = self._file.read(name).view(np.int32)
            self._converted[f"{name}.tokens"] = tokens.ravel().astype(np.float64)
            self._converted[f"{name}.lengths"] = np.full(len(tokens), tokens.shape[1], np.float64)
        if self.settings["dtype"] is None and self.settings["max_kl"] is None:  # --read alone did not quantise
            self._converted["format.name"] = as_array("source")

    @property
    def names(self) -> list[str]:
        return [*self._stored_names, *self._converted]

    def layout(self, name: str) -> Layout:
        if name in self._converted:
            return Layout(self._converted[name].dtype, self._converted[name].shape)
        if name not in self._stored_names:
            raise self._file.damaged(f"it lacks {name}")
        return self._file.layout(self._stored_names[name])

    def read(self, name: str) -> np.ndarray:
        return self._converted[name] if name in self._converted else self._file.read(self._stored_names[name])

    def read_part(self, name: str, split: Split) -> np.ndarray:
        """This rank's part of an array. The rest is read for the checksum, but never held."""
        self._file.verify(stored := self._stored_names[name])
        return np.concatenate(
            [self._file.read_span(stored, span) for span in (split.own_span, slice(split.whole_size, None))]
        )


def write_resume_file(
    path: Path, settings: Mapping[str, Any], layouts: Mapping[str, Layout], produce: Callable[[str], np.ndarray]
) -> None:
    write_tensors(path, layouts, produce, {_KEY: json.dumps({"version": RESUME_VERSION, "settings": settings})})


def as_array(value: np.ndarray | float | str) -> np.ndarray:
    """A value as the file holds it: a number in one float64, and text in bytes."""
    if isinstance(value, str):
        return np.frombuffer(value.encode(), np.uint8)
    return value if isinstance(value, np.ndarray) else np.array([value], np.float64)


def damaged(path: Path, name: str) -> CastrefError:
    return CastrefError(f"{path} is damaged ({name} is missing or has the wrong size); {_CURE}")
