"""A LightningModule around a Hugging Face text classifier."""

from __future__ import annotations

import copy
import logging
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from cfl.data.tokens import PackedText, TokenTable
from cfl.errors import require
from cfl.tasks import traits
from cfl.tasks.transformer import Transformer, original_id

log = logging.getLogger(__name__)


class Classifier(Transformer):
    """Cross-entropy in nats per example, over every label of the data from the start. `scratch:SIZE` is a BERT.

    A text is given to the model as its tokeniser would give it.
    """

    kind = "classifier"
    has_accuracy = True
    auto_class = transformers.AutoModelForSequenceClassification
    noun = "a classifier"
    peft_task = "SEQ_CLS"
    _has_trained_head = False

    def packed(self, table: TokenTable, rows: np.ndarray, keys: np.ndarray | int | None) -> PackedText:
        return table.labelled(rows, self._pad if self._is_decoder else None)

    def expected_terms(self, table: TokenTable, lengths: np.ndarray) -> np.ndarray:
        return np.ones(len(lengths))

    def words(self, data: Any, rows: np.ndarray, key: int | None) -> np.ndarray:
        return np.array(data.label_names, object)[data.table.labels[rows]]

    def configure_model(self) -> None:
        require(
            hasattr(self, "net"),
            "Classifier takes its labels from the data. Call setup_data(data) before fit().",
        )

    @cached_property
    def _is_decoder(self) -> bool:
        return traits.is_causal(self.net)

    @property
    def _pad(self) -> int:
        """A decoder pools from the last piece that is not this one."""
        return traits.pad_of(self.net) or 0

    def _check_loaded(self, missing: list[str]) -> None:
        """A language model has no such head, and may lack a pooler. They are trained whole."""
        self._has_trained_head = not any(key.startswith(f"{self._output_name()}.") for key in missing)
        inside = [key for key in missing if key.startswith(f"{self.net.base_model_prefix}.")]
        self.new_layers = sorted({key.rpartition(".")[0] for key in inside if ".pooler." in key})
        super()._check_loaded([key for key in inside if ".pooler." not in key])

    def _choose_trained(self, from_scratch: bool) -> None:
        net = self.net
        head = [
            name
            for name, part in net.named_children()
            if part is not net.base_model and list(part.parameters())
        ]
        self.new_layers = [*self.new_layers, *head]
        if traits.pad_of(net) is None and self._is_decoder:
            net.config.get_text_config().pad_token_id = self._pad
        super()._choose_trained(from_scratch)

    def _fit_to(self, data: Any) -> None:
        require(
            data.label_names, "The data has no labels. Prepare it for this model: data.prepare(classifier)."
        )
        self.pad_id = original_id(data, data.table.pad_id)
        if self.cut is None and self._is_decoder:
            self.net.config.get_text_config().pad_token_id = self.pad_id
        self._set_labels(data.label_names)

    def _set_labels(self, names: list[str]) -> None:
        """One output for each label. A trained head that knows any of them keeps all its labels and their rows."""
        config, old = self.net.config, self.net.get_submodule(self._output_name())
        known = {str(name): int(row) for row, name in config.id2label.items()}
        if known.keys().isdisjoint(names):
            known = {name.removeprefix("LABEL_"): row for name, row in known.items()}
        if not self._has_trained_head:
            known = {}
        elif known.keys().isdisjoint(names):
            log.warning(
                f"The head of {self.options.name} knows none of the data's labels, so it starts at random."
            )
            known = {}
        labels = [*names, *sorted(known.keys() - set(names), key=known.__getitem__)]
        new = nn.Linear(old.in_features, len(labels), old.bias is not None).to(old.weight)
        with torch.no_grad():
            for key, parameter in new.named_parameters():
                parameter.normal_(0, 0.02 * (key == "weight"))
                rows = [row for row, name in enumerate(labels) if name in known]
                parameter[rows] = old.get_parameter(key)[[known[labels[row]] for row in rows]]
        self.net.set_submodule(self._output_name(), new.requires_grad_(old.weight.requires_grad))
        config.id2label, config.label2id = (
            dict(enumerate(labels)),
            {name: row for row, name in enumerate(labels)},
        )
        config.problem_type, self.net.num_labels = "single_label_classification", len(labels)
        self._has_trained_head = True

    def _output_name(self) -> str:
        body, outputs = set(self.net.base_model.modules()), self.net.config.num_labels
        return [
            name
            for name, layer in self.net.named_modules()
            if isinstance(layer, nn.Linear) and layer.out_features == outputs and layer not in body
        ][-1]

    def _logits(self, ids: Tensor, mask: Tensor, scored: Tensor) -> Tensor:
        if not self._is_decoder:
            return self.net(input_ids=ids, attention_mask=mask).logits
        return self.net(
            input_ids=ids.masked_fill(mask == 0, self._pad), attention_mask=mask, use_cache=False
        ).logits

    def _save_beside(self, path: Path) -> None:
        """The tokeniser can pad, and an adapter has the config that names its labels."""
        tokenizer = self.tokenizer
        if tokenizer.pad_token is None:
            tokenizer = copy.deepcopy(tokenizer)
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(self.pad_id)
        tokenizer.save_pretrained(path)
        if self.options.lora_rank is not None:
            config = copy.deepcopy(self.net.config)
            if self.cut is not None:
                self.cut.restore_config(config)
            config.save_pretrained(path)
