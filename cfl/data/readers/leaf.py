"""The JSON of LEAF (Caldas et al., *LEAF: A Benchmark for Federated Settings*), as flat records."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cfl.data.notes import quoted
from cfl.errors import require

MARKERS = {"<PAD>", "<BOS>", "<EOS>"}


def recognises(document: Any) -> bool:
    return isinstance(document, dict) and isinstance(document.get("user_data"), dict)


def records(document: dict[str, Any], path: Path) -> Iterator[dict[str, Any]]:
    """One record for each `x`, with the user as `device_id` and an entry from each of the user's lists.

    `tenth` says in which tenth of the user's list the example stands, for data that has no time.
    """
    for user, lists in document["user_data"].items():
        require(
            isinstance(lists, dict) and isinstance(lists.get("x"), list),
            f"{path} looks like LEAF's JSON, but user {quoted(user)} has no list named x.",
        )
        count = len(lists["x"])
        aligned = {
            name: items for name, items in lists.items() if isinstance(items, list) and len(items) == count
        }
        for index, x in enumerate(lists["x"]):
            beside = {name: items[index] for name, items in aligned.items()}
            yield {**_fields(x), **beside, "device_id": user, "tenth": str(index * 10 // count + 1)}


def _fields(x: Any) -> dict[str, Any]:
    if isinstance(x, dict):
        return x
    if isinstance(x, str):
        return {"text": x}
    if isinstance(x, list) and all(isinstance(words, list) for words in x):  # Reddit: sequences of words
        return {"text": " ".join(w for words in x for w in words if isinstance(w, str) and w not in MARKERS)}
    if isinstance(x, list) and len(x) in (5, 6):  # Sent140: id, date, query, user, text
        return {"timestamp": x[1], "text": x[4]}
    return {}
