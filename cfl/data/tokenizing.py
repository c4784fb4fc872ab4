"""Texts to piece ids, a block at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from cfl.data.base import ranges

BLOCK_ROWS = 131_072
BLOCK_BYTES = 8_000_000
ENCODE_BYTES = 500_000


def tokenize(texts: pa.ChunkedArray, backend: Tokenizer, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The first `most` pieces of each text, end to end, and each text's full count of pieces.

    No start or end piece is added, and `[MASK]` in a text is plain text.
    """
    backend.encode_special_tokens = True
    encode = _by_word if _words_are_independent(backend) else _by_text
    dtype = np.min_scalar_type(backend.get_vocab_size())
    pieces, counts = [np.zeros(0, dtype)], [np.zeros(0, np.int32)]
    for block in _blocks(texts, BLOCK_BYTES):
        ids, lengths = encode(block, backend)
        if lengths.max() > most:
            ids = ids[ranges(np.cumsum(lengths) - lengths, np.minimum(lengths, most))]
        pieces.append(ids.astype(dtype))
        counts.append(lengths.astype(np.int32))
    return np.concatenate(pieces), np.concatenate(counts)


def _blocks(texts: pa.ChunkedArray, size: int) -> Iterator[pa.Array]:
    """Runs of texts of about `size` bytes, so that memory does not depend on how long the texts are."""
    for first in range(0, len(texts), BLOCK_ROWS):
        block = texts.slice(first, BLOCK_ROWS)
        group = np.cumsum(pc.binary_length(block).to_numpy() + 8) // size
        for start, stop in itertools.pairwise([0, *np.flatnonzero(np.diff(group)) + 1, len(block)]):
            yield pa.concat_arrays(block.slice(start, stop - start).chunks)


def _words_are_independent(backend: Tokenizer) -> bool:
    """Whether a text's pieces are those of its words, as with BERT's tokeniser."""
    return (
        isinstance(backend.model, models.WordPiece)
        and isinstance(backend.normalizer, normalizers.BertNormalizer)
        and isinstance(backend.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
        and all(piece.special for piece in backend.get_added_tokens_decoder().values())
    )


def _by_text(texts: pa.Array, backend: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """Encode each distinct text once."""
    distinct = texts.dictionary_encode()
    encoded = [
        encoding.ids
        for block in _blocks(pa.chunked_array([distinct.dictionary]), ENCODE_BYTES)
        for encoding in backend.encode_batch_fast(block.to_pylist(), add_special_tokens=False)
    ]
    lists = pa.array(encoded, pa.large_list(pa.int32())).take(distinct.indices)
    return lists.flatten().to_numpy(), np.diff(lists.offsets.to_numpy())


def _by_word(texts: pa.Array, backend: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """Encode each distinct word once."""
    words = pc.split_pattern(texts, " ")
    ids, lengths = _by_text(words.flatten(), backend)
    return ids, np.diff(np.concatenate([[0], np.cumsum(lengths)])[words.offsets.to_numpy()])
