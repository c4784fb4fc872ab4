"""Tokenisers: a pretrained one, or a WordPiece vocabulary learned from the warm-up text."""

from __future__ import annotations

import json
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from cfl.data.sizes import scratch_size
from cfl.errors import CflError, require
from cfl.runtime.files import fingerprint

SPECIALS = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
ASCII = string.ascii_lowercase + string.digits + string.punctuation
FALLBACK_LENGTH = 512


@dataclass(frozen=True)
class Vocabulary:
    backend: Tokenizer
    roles: dict[str, int | None]
    """The ids of the pieces named in `SPECIALS`."""
    special_ids: list[int]

    @property
    def fingerprint(self) -> str:
        return fingerprint([json.loads(self.backend.to_str()), self.roles, self.special_ids])

    @classmethod
    def of(cls, tokenizer: Any) -> Vocabulary:
        """From a Hugging Face fast tokeniser."""
        backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        backend.no_padding()
        backend.no_truncation()
        added = [index for index, piece in backend.get_added_tokens_decoder().items() if piece.special]
        roles = {role: getattr(tokenizer, f"{role}_token_id") for role in SPECIALS}
        return cls(backend, roles, sorted({*tokenizer.all_special_ids, *added}))


def learn(texts: Sequence[str], size: int) -> Vocabulary:
    """An uncased WordPiece vocabulary of at most `size` pieces: a pure function of the texts.

    The trainer breaks ties between pairs by their ids, and numbers its first pieces in hash order, which
    differs from run to run. So the alphabet is chosen here and handed over already numbered.
    """
    backend = _bert(models.WordPiece())
    counts: Counter[str] = Counter()
    for text, repeats in Counter("".join(texts)).items():
        for character in backend.normalizer.normalize_str(text):
            counts[character] += repeats
    alphabet, pieces = [], list(SPECIALS.values())
    for character in [*ASCII, *sorted(counts.keys() - set(ASCII), key=lambda c: (-counts[c], c))]:
        if character.isspace() or len(pieces) >= size * 3 // 4:
            continue
        joins = len(backend.pre_tokenizer.pre_tokenize_str(backend.normalizer.normalize_str(f"a{character}")))
        alphabet.append(character)
        pieces += [character, f"##{character}"] if joins == 1 else [character]
    trainer = trainers.WordPieceTrainer(
        vocab_size=size,
        min_frequency=2,
        special_tokens=pieces,
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    learned = sorted(backend.get_vocab().keys() - set(pieces))
    ids = {piece: index for index, piece in enumerate(pieces + learned)}

    backend = _bert(models.WordPiece(ids, unk_token="[UNK]"))
    backend.add_special_tokens(list(SPECIALS.values()))
    backend.post_processor = processors.BertProcessing(("[SEP]", ids["[SEP]"]), ("[CLS]", ids["[CLS]"]))
    return Vocabulary(
        backend, {role: ids[piece] for role, piece in SPECIALS.items()}, list(range(len(SPECIALS)))
    )


def _bert(model: models.WordPiece) -> Tokenizer:
    backend = Tokenizer(model)
    backend.normalizer = normalizers.BertNormalizer(lowercase=True)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def wrap_learned(saved: str, max_tokens: int) -> Any:
    """A learned vocabulary, from its JSON, as a Hugging Face tokeniser."""
    from transformers import BertTokenizer

    return BertTokenizer(vocab=json.loads(saved)["model"]["vocab"], model_max_length=max_tokens)


def load_pretrained(name: str, flag: str) -> Any:
    from transformers import AutoTokenizer

    remedy = "Give a hub name, a folder written by save_pretrained, or a size such as scratch:tiny."
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError, TypeError) as error:
        cause = str(error).strip().splitlines()[0]
        raise CflError(f"Cannot load a tokeniser for {flag} {name}: {cause} {remedy}") from error
    require(
        hasattr(tokenizer, "backend_tokenizer") and len(tokenizer) > len(tokenizer.all_special_ids),
        f"{flag} {name} has no fast tokeniser. Save one beside the model, or name one with --data.tokenizer.",
    )
    absent = [
        role for role in ("cls", "sep", "mask", "pad") if getattr(tokenizer, f"{role}_token_id") is None
    ]
    require(
        not absent,
        f"The tokeniser of {flag} {name} has no {' or '.join(absent)} piece, so it is not for a masked LM. "
        "Choose a model such as google-bert/bert-base-uncased.",
    )
    return tokenizer


def longest_input(model_name: str) -> int:
    """The most tokens that the model takes, start and end pieces included."""
    if size := scratch_size(model_name):
        return size.max_positions
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(model_name)
    except (OSError, ValueError):  # a folder with a tokeniser only; a bad model name is reported by the model
        return FALLBACK_LENGTH
    positions = getattr(config, "max_position_embeddings", None) or FALLBACK_LENGTH
    counts_from_pad = "roberta" in config.model_type or config.model_type in (
        "camembert",
        "mpnet",
        "longformer",
    )
    return positions - (config.pad_token_id + 1 if counts_from_pad else 0)
