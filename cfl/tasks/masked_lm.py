"""A LightningModule around a Hugging Face masked language model."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from cfl.data.sizes import ScratchSize, scratch_size
from cfl.data.tokens import IGNORE, PackedText, TokenTable
from cfl.errors import CflError, require
from cfl.runtime import files
from cfl.tasks.settings import MaskedLMOptions
from cfl.tasks.text import TextTask

log = logging.getLogger(__name__)

# Model types whose head reads each position of the encoder's output on its own.
POSITIONWISE_HEADS = {"bert", "distilbert", "roberta", "xlm-roberta"}


class MaskedLM(TextTask):
    """A masked LM whose loss is cross-entropy in nats per masked token.

    Args:
        name: A hub name, a folder, or `scratch:SIZE`.
        dropout: Replaces every dropout rate of the model; None keeps its own.
    """

    kind = "masked_lm"

    def __init__(self, name: str = MaskedLMOptions.name, dropout: float | None = None) -> None:
        super().__init__()
        self.options = MaskedLMOptions(name, dropout)
        self.tokenizer_name = name
        self.tokenizer: Any = None
        self.kept_ids: Tensor | None = None
        self.uncut: dict[str, Tensor] = {}

    @classmethod
    def wrap(cls, net: nn.Module) -> MaskedLM:
        """A module around a Hugging Face model that is already built."""
        module = cls()
        module.net = net
        return module

    def setup_data(self, data: Any) -> None:
        """Build the model to fit the vocabulary of prepared text data."""
        require(hasattr(data, "tokenizer"), "MaskedLM needs text. For images, add --model CNN.")
        self.tokenizer = data.tokenizer
        if not hasattr(self, "net"):
            size, dropout = scratch_size(self.options.name), self.options.dropout
            self.net = _scratch(size, self.tokenizer, dropout) if size else _load(self.options.name, dropout)
        require(
            len(self.tokenizer) <= self.net.config.vocab_size,
            f"The tokeniser has {len(self.tokenizer)} pieces but {self.options.name} has only "
            f"{self.net.config.vocab_size}. Leave --data.tokenizer unset to use the model's own.",
        )
        if data.kept_ids is not None:
            self._cut_vocabulary(torch.tensor(data.kept_ids, dtype=torch.long))

    def configure_model(self) -> None:
        """Under a Trainer, load a pretrained model that `setup_data` has not built."""
        if not hasattr(self, "net"):
            require(
                not scratch_size(self.options.name),
                f"{self.options.name} takes its vocabulary from the data. Call setup_data(data) before fit().",
            )
            self.net = _load(self.options.name, self.options.dropout)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        """Logits at the masked positions, as [masked, vocabulary]."""
        masked = batch["labels"] != IGNORE
        inputs = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]}
        if self.net.config.model_type not in POSITIONWISE_HEADS:
            return self.net(**inputs).logits[masked]

        def keep_masked(_module: nn.Module, _inputs: Any, output: Any) -> None:
            output["last_hidden_state"] = output["last_hidden_state"][masked]

        with self.net.base_model.register_forward_hook(keep_masked):
            return self.net(**inputs).logits

    def packed(self, table: TokenTable, rows: np.ndarray, keys: np.ndarray | int | None) -> PackedText:
        return table.packed(rows, keys)

    def expected_terms(self, table: TokenTable, lengths: np.ndarray) -> np.ndarray:
        chance = table.mask_probability
        # Rounded, since a power's last bit differs between CPUs.
        return np.rint(1024 * (chance * (lengths - 2) + (1 - chance) ** (lengths - 2))) / 1024

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """For a Trainer. `fit` trains devices with plain SGD."""
        return torch.optim.AdamW(
            [each for each in self.parameters() if each.requires_grad], default_rate(self)
        )

    def save_model(self, folder: Path, data: Any) -> None:
        """Save the model and tokeniser in `model/`, for `from_pretrained`. Cut pieces get their first values back."""
        net = self.net
        if self.kept_ids is not None:
            net = copy.deepcopy(net).cpu()
            for name, full in self.uncut.items():
                parameter = net.get_parameter(name)
                parameter.data = full.to(parameter.dtype).index_copy(0, self.kept_ids, parameter.data)
            _set_vocab_size(net)
        with _quietly(), files.atomic(folder / "model") as path:
            net.save_pretrained(path)
            self.tokenizer.save_pretrained(path)

    def _cut_vocabulary(self, kept_ids: Tensor) -> None:
        require(
            self.net.config.model_type in POSITIONWISE_HEADS,
            f"--data.cut_vocabulary works with BERT, DistilBERT and RoBERTa, not {self.options.name}.",
        )
        self.kept_ids = kept_ids
        sides = (self.net.get_input_embeddings(), self.net.get_output_embeddings())
        per_piece = {id(parameter) for side in sides for parameter in side.parameters()}
        for name, parameter in self.net.named_parameters():
            if id(parameter) in per_piece:
                self.uncut[name] = parameter.data
                parameter.data = parameter.data[kept_ids]
        _set_vocab_size(self.net)


def default_rate(module: nn.Module) -> float:
    """1.5e-3 up to width 128. It falls with the square of the width, to about 4e-5 for BERT-base."""
    width = module.net.config.hidden_size if isinstance(module, MaskedLM) else 128
    return 1.5e-3 * min(1.0, 128 / width) ** 2


def _set_vocab_size(net: Any) -> None:
    embedding = net.get_input_embeddings()
    size = len(embedding.weight)
    net.config.vocab_size = embedding.num_embeddings = net.get_output_embeddings().out_features = size


def _with_dropout(config: Any, dropout: float | None) -> Any:
    if dropout is not None:
        for name, value in config.to_dict().items():
            if "dropout" in name and isinstance(value, int | float):
                setattr(config, name, dropout)
    return config


def _scratch(size: ScratchSize, tokenizer: Any, dropout: float | None) -> Any:
    config = transformers.BertConfig(
        vocab_size=len(tokenizer),
        hidden_size=size.width,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        intermediate_size=4 * size.width,
        max_position_embeddings=size.max_positions,
        pad_token_id=tokenizer.pad_token_id,
    )
    return transformers.BertForMaskedLM(_with_dropout(config, dropout))


def _load(name: str, dropout: float | None) -> Any:
    try:
        with _quietly():
            config = _with_dropout(transformers.AutoConfig.from_pretrained(name), dropout)
            net, info = transformers.AutoModelForMaskedLM.from_pretrained(
                name, config=config, dtype=torch.float32, output_loading_info=True
            )
    except (OSError, ValueError) as error:
        raise CflError(
            f"Cannot load --model.name {name} as a masked LM: {str(error).splitlines()[0]} "
            "Give a hub name, a folder written by save_pretrained, or a size such as scratch:tiny."
        ) from error
    if missing := sorted(info["missing_keys"]):
        log.warning(
            f"{name} has no trained MLM head: {len(missing)} tensors, such as {missing[0]}, start at random. "
            "Learning them will swamp forgetting. Raise --warmup.epochs, or choose another --model.name."
        )
    return net.train()


@contextmanager
def _quietly() -> Iterator[None]:
    """Hold back transformers' load report and progress bars."""
    logs = transformers.utils.logging
    level, bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(level)
        if bars:
            logs.enable_progress_bar()
