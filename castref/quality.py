"""The casting record of a file, and its quality metrics. Anyone may have written it, so nothing in it is trusted."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from castref_engine.checkpoint.sources import cached_model

RUINOUS_KL = 1.0  # nats a token

OWN_TEXT = "the text of --eval-text"  # how a record describes text that the user named

# The descriptions of the held-out text that name no file.
_TEXTS = (
    OWN_TEXT,
    "held-out passages of the training text",
    "held-out replies of the training text",
    "held-out text sampled from the original model",
)
_LARGEST = {
    "read": 1e3,  # above 1 where a cast adds weights to its source's
    "bits": 1e5,
    "sparsity": 1.0,
    "kl": 1e30,
    "top1": 1.0,
    "nll": 1e30,
    "nll_against": 1e30,
    "bytes_per_token": 1e18,
    "tokens": 1e18,
}


def valid_metrics(quality: object) -> dict[str, Any]:
    """The entries of a quality record that have the right type and range, and ``ruined``. Empty for no record."""
    if not isinstance(quality, Mapping):
        return {}
    metrics = {
        name: quality[name]
        for name, largest in _LARGEST.items()
        if _is_number(quality.get(name)) and 0 <= quality[name] <= largest
    }
    if isinstance(quality.get("text"), str):
        metrics["text"] = quality["text"]
    return metrics | {"ruined": is_ruined(quality)}


def is_ruined(quality: object) -> bool:
    """What the record says, or else whether it has a KL above `RUINOUS_KL` or NaN."""
    if not isinstance(quality, Mapping):
        return False
    if isinstance(quality.get("ruined"), bool):
        return quality["ruined"]
    return _is_number(quality.get("kl")) and not quality["kl"] <= RUINOUS_KL


def without_metrics(casting: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """A casting record for weights in another format. Its metrics and dial go, but a ruined cast stays marked."""
    if casting is None:
        return None
    kept = {key: value for key, value in casting.items() if key not in ("quality", "dial")}
    return kept | {"quality": {"ruined": True}} if is_ruined(casting.get("quality")) else kept


def without_paths(casting: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """A casting record that is fit to publish. Those of castref 0.2.0 and earlier name local files."""
    if casting is None:
        return None
    record = dict(casting)
    for key in ("teacher", "fine_tuned_from"):
        if isinstance(model := record.get(key), Mapping) and "name" in model:
            record[key] = {field: value for field, value in model.items() if field != "name"}
            if cached_model(str(model["name"])):  # only the cache can tell a hub id from a relative path
                record[key]["hub_id"] = model["name"]
    if isinstance(quality := record.get("quality"), Mapping) and quality.get("text", OWN_TEXT) not in _TEXTS:
        record["quality"] = {**quality, "text": OWN_TEXT}
    return record


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
