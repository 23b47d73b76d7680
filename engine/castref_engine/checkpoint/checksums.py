"""The checksums that castref's own files carry in their metadata. docs/format.md specifies them."""

import json
from collections.abc import Mapping
from typing import Any

import xxhash

Checksum = xxhash.xxh3_64  # ten times as fast as the CRC of zlib, which would slow a load
_HEADER_KEY, _TENSORS_KEY = "castref_header_checksum", "castref_checksums"


def with_checksums(metadata: Mapping[str, str], entries: Mapping[str, Any], sums: Mapping[str, str]) -> dict[str, str]:
    """The metadata, with the checksums of the tensors and of the header that has these entries."""
    sealed = {**metadata, _TENSORS_KEY: " ".join(sums[name] for name in sorted(entries))}
    return sealed | {_HEADER_KEY: _header_checksum(sealed, entries)}


def stated_checksums(metadata: Mapping[str, str], entries: Mapping[str, Any]) -> dict[str, str]:
    """Each tensor's checksum, or none for a file without them. Raises ValueError if the header is damaged."""
    if _HEADER_KEY not in metadata and _TENSORS_KEY not in metadata:  # no flipped bit hides both
        return {}
    if metadata.get(_HEADER_KEY) != _header_checksum(metadata, entries):
        raise ValueError("the checksum of its header is wrong")
    return dict(zip(sorted(entries), metadata.get(_TENSORS_KEY, "").split(), strict=True))


def _header_checksum(metadata: Mapping[str, str], entries: Mapping[str, Any]) -> str:
    """It leaves out the order and the offsets, so that another program may save the same tensors again."""
    layouts = {name: [entry["dtype"], entry["shape"]] for name, entry in entries.items()}
    others = {key: value for key, value in metadata.items() if key != _HEADER_KEY}
    return Checksum(json.dumps([others, layouts], sort_keys=True).encode()).hexdigest()
