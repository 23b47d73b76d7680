"""Downloads a model from the Hugging Face hub: the files that castref reads, and no others."""

import glob
import re
import warnings
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

from castref_engine.checkpoint.adapterconfig import ADAPTER_CONFIG
from castref_engine.checkpoint.adapters import ADAPTER_WEIGHTS
from castref_engine.checkpoint.hfweights import entry_files, no_weights, weight_files
from castref_engine.checkpoint.textassets import TEXT_FILES
from castref_engine.checkpoint.textfile import read_json
from castref_engine.errors import CastrefError, CastrefWarning

# A revision is a git name, and so has no colon.
HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[^:\s]+))?(?::(?P<file>.+))?")
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


def download(repo: str, revision: str | None = None, file: str | None = None) -> Path:
    """The folder of a repository's model or adapter, or its cast file, in the hub client's cache."""
    try:
        return _Repository(repo, revision).model(file)
    except (CastrefError, Warning):
        raise
    except Exception as error:  # the client raises its own types and those of its HTTP library
        raise CastrefError(_explained(error, repo, revision)) from error


class _Repository:
    def __init__(self, repo: str, revision: str | None) -> None:
        import huggingface_hub as hub  # slow to import, and most runs never need it

        self._repo, self._revision, self._offline = repo, revision, False
        try:
            info = hub.HfApi().model_info(repo, revision=revision)
            self._names = [file.rfilename for file in info.siblings or ()]
        except hub.errors.RevisionNotFoundError:
            raise
        except Exception as error:
            self._offline = True
            try:
                folder = self._fetch([])
            except hub.errors.LocalEntryNotFoundError:
                raise error from None
            self._names = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
            if not hub.constants.HF_HUB_OFFLINE:
                message = f"the hub did not supply {repo} ({_reason(error)}), so the copy in the cache is used"
                warnings.warn(message, CastrefWarning, stacklevel=2)

    def model(self, file: str | None) -> Path:
        casts = [name for name in self._names if name.endswith(".safetensors")]
        texts = [name for name in self._names if any(fnmatch(name, pattern) for pattern in TEXT_FILES)]
        if file is not None:
            if file not in self._names:
                raise CastrefError(f"{self._place} has no file {file}; it has {', '.join(casts) or 'no cast file'}")
            return self._fetch([file]) / file
        if ADAPTER_CONFIG in self._names:
            if ADAPTER_WEIGHTS not in self._names:
                raise CastrefError(no_weights(self._place, self._names))
            return self._fetch([ADAPTER_CONFIG, ADAPTER_WEIGHTS, *texts])
        if "config.json" in self._names:
            entries = entry_files(read_json(self._fetch(["config.json"]) / "config.json"))
            if entries := tuple(name for name in entries if name in self._names):
                folder = self._fetch([*texts, *(name for name in entries if name.endswith(".json"))])
                return self._fetch(weight_files(folder, self._names))
        if not casts:
            raise CastrefError(no_weights(self._place, self._names))
        if len(casts) > 1:
            choices = ", ".join(f"{self._repo}:{name}" for name in casts)
            raise CastrefError(f"{self._place} has several files; name a cast file among {choices:.400}")
        return self._fetch(casts) / casts[0]

    @property
    def _place(self) -> str:
        return f"the cached copy of {self._repo}" if self._offline else self._repo

    def _fetch(self, names: Iterable[str]) -> Path:
        from huggingface_hub import snapshot_download

        patterns = [glob.escape(name) for name in names]
        folder = Path(
            snapshot_download(
                self._repo, revision=self._revision, allow_patterns=patterns, local_files_only=self._offline
            )
        )
        self._revision = folder.name  # the commit, so that a push meanwhile cannot mix two models
        return folder


def _explained(error: Exception, repo: str, revision: str | None) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated; ask for access at {constants.ENDPOINT}/{repo}, then {_LOG_IN}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"{repo} is neither a local path nor a model on the hub; check the name, or if it is private, {_LOG_IN}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no revision {revision}; give a branch, a tag or a commit, or leave it out"
    if constants.HF_HUB_OFFLINE:
        return f"{repo} is neither a local path nor in the hub's cache; unset HF_HUB_OFFLINE to download it"
    return (
        f"{repo} is not a local path, and the hub did not supply it ({_reason(error)}); "
        "check the network and the disk, or download it elsewhere and give its folder"
    )


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
