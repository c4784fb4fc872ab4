"""Layer groups, as a user of the model thinks of them."""

from __future__ import annotations

import re

_NORM = re.compile(r"(LayerNorm|layer_norm)\.")
_BLOCK = re.compile(r"\.layer\.(\d+)\.(attention\.)?")
_HEAD = re.compile(r"^net\.(cls|lm_head|vocab_transform|vocab_projector)\.")


def group_of(parameter: str) -> str:
    """`embeddings`, `block N attention`, `block N feed-forward`, `norms` or `head` for BERT and its kin.

    Blocks count from 1. The output matrix is tied to the word embeddings, and counts with them.
    In any other model, a parameter's group is the layer that holds it.
    """
    if parameter.startswith("net."):
        if _NORM.search(parameter):
            return "norms"
        if block := _BLOCK.search(parameter):
            return f"block {int(block[1]) + 1} {'attention' if block[2] else 'feed-forward'}"
        if ".embeddings." in parameter:
            return "embeddings"
        if _HEAD.match(parameter):
            return "head"
    layer, _, name = parameter.rpartition(".")
    return f"{layer} statistics" if name.startswith("running_") else layer or name
