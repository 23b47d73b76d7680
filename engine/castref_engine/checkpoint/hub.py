"""Downloads a model from the Hugging Face hub: the files that castref reads, and no others."""

import re
import warnings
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


def download(name: str) -> Path:
    """The folder of a hub id's model or adapter, or its cast file, in the hub client's cache.

    If the hub refuses or does not answer within the client's time limit, a cached copy is used with a warning.
    """
    from huggingface_hub import HfApi, constants, errors  # slow to import, and most runs never need it

    repo, revision, file = _parts(name)
    try:
        info = HfApi().model_info(repo, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return _Snapshot(repo, revision, [each.rfilename for each in info.siblings or ()]).model(file)
    except CastrefError:
        raise
    except Exception as error:  # the client raises its own types and those of its HTTP library
        if isinstance(error, errors.RevisionNotFoundError) or not (path := cached_copy(name)):
            raise CastrefError(_explained(error, repo, revision)) from error
        if not constants.HF_HUB_OFFLINE:
            message = f"the hub did not supply {repo} ({_reason(error)}), so the copy in the cache is used"
            warnings.warn(message, CastrefWarning, stacklevel=2)
        return path


def cached_copy(name: str) -> Path | None:
    """What `download` gives, if all of it is in the cache. This uses no network."""
    from huggingface_hub import snapshot_download

    try:
        repo, revision, file = _parts(name)
        folder = Path(snapshot_download(repo, revision=revision, allow_patterns=[], local_files_only=True))
        names = [each.relative_to(folder).as_posix() for each in folder.rglob("*") if each.is_file()]
        return _Snapshot(repo, folder.name, names, offline=True).model(file)
    except (OSError, ValueError):  # the client's errors for a missing file and for a malformed id, and ours
        return None


def _parts(name: str) -> tuple[str, str | None, str | None]:
    if not (match := HUB_ID.fullmatch(name)):
        raise CastrefError(f"{name!r:.80} is not a hub id (owner/name)")
    return match["repo"], match["revision"], match["file"]


class _Snapshot:
    """One revision of a repository, which has the files ``names``."""

    def __init__(self, repo: str, revision: str | None, names: list[str], offline: bool = False) -> None:
        self._repo, self._revision, self._names, self._offline = repo, revision, names, offline

    def model(self, file: str | None) -> Path:
        """A folder's weights are fetched last, so that a cached copy which has them is whole."""
        casts = [name for name in self._names if name.endswith(".safetensors")]
        if file is not None:
            if file not in self._names:
                raise CastrefError(f"{self._repo} has no file {file}; it has {', '.join(casts) or 'no cast file'}")
            return self._fetch(file)
        texts = [name for name in self._names if any(fnmatch(name, pattern) for pattern in TEXT_FILES)]
        if ADAPTER_CONFIG in self._names:
            if ADAPTER_WEIGHTS not in self._names:
                raise CastrefError(no_weights(self._repo, self._names))
            for name in (ADAPTER_CONFIG, *texts):
                self._fetch(name)
            return self._fetch(ADAPTER_WEIGHTS).parent
        if "config.json" in self._names:
            config = self._fetch("config.json")
            if entries := [name for name in entry_files(read_json(config)) if name in self._names]:
                for name in (*texts, *(entry for entry in entries if entry.endswith(".json"))):
                    self._fetch(name)
                for name in weight_files(config.parent, self._names):
                    self._fetch(name)
                return config.parent
        if not casts:
            raise CastrefError(no_weights(self._repo, self._names))
        if len(casts) > 1:
            choices = ", ".join(f"{self._repo}:{name}" for name in casts)
            raise CastrefError(f"{self._repo} has several files; name a cast file among {choices:.400}")
        return self._fetch(casts[0])

    def _fetch(self, name: str) -> Path:
        """Download a file. `snapshot_download` would take several at once, but its requests have no time limit."""
        from huggingface_hub import hf_hub_download

        path = Path(hf_hub_download(self._repo, name, revision=self._revision, local_files_only=self._offline))
        self._revision = path.parents[name.count("/")].name  # the commit, so that a push cannot mix two models
        return path


def _explained(error: Exception, repo: str, revision: str | None) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated; ask for access at {constants.ENDPOINT}/{repo}, then {_LOG_IN}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"{repo} is neither a local path nor a model on the hub; check the name, or if it is private, {_LOG_IN}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no revision {revision}; give a branch, a tag or a commit, or leave it out"
    if constants.HF_HUB_OFFLINE:
        return f"{repo} is neither a local path nor whole in the hub's cache; unset HF_HUB_OFFLINE to download it"
    return (
        f"{repo} is not a local path, and the hub did not supply it ({_reason(error)}); "
        "check the network and the disk, or download it elsewhere and give its folder"
    )


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
