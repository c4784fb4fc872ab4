"""A pretrained model from a hub name or a folder, with what can go wrong explained."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from safetensors import SafetensorError

from cfl.data import pretrained
from cfl.errors import CflError, require

RESIZE = "If you added tokens, call resize_token_embeddings(len(tokenizer)) on the model and save it again."


@dataclass(frozen=True)
class Loaded:
    net: Any
    missing: list[str]
    """The parameters that the checkpoint lacks, which start at random."""
    commit: str | None
    merged: bool
    """Whether an adapter was merged in, so that no saved model has these weights."""


def load(auto_class: Any, noun: str, name: str, revision: str | None, dropout: float | None) -> Loaded:
    """`noun` is what `auto_class` builds, for messages."""
    try:
        with pretrained.quietly():
            config = with_dropout(pretrained.load_config(name, revision), dropout)
            require(
                type(config) in auto_class._model_mapping and not config.is_encoder_decoder,
                f"--model.name {name} is a {config.model_type} model, which cfl cannot use as {noun}. {_fits(config)}",
            )
            commit, base = pretrained.commit_of(name, revision), pretrained.adapter_base(name)
            source, revision = base or (name, revision)
            net, info = auto_class.from_pretrained(
                source,
                revision=revision,
                config=config,
                dtype=torch.float32,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
            replaced: tuple[str, ...] = ()
            if base:
                net, replaced = _merged(net, name)
    except CflError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().splitlines()[0]
        raise CflError(
            f"Cannot load --model.name {name} as {noun}: {cause} {pretrained.advice(revision)}"
        ) from error
    for key, saved, wanted in sorted(info["mismatched_keys"]):
        require(
            key.startswith(replaced),
            f"The weights of --model.name {name} do not fit its config.json: {key} is {list(saved)}, not "
            f"{list(wanted)}. Undo any edit of that file. {RESIZE}",
        )
    missing = sorted(key for key in info["missing_keys"] if not key.startswith(replaced))
    return Loaded(net.train(), missing, commit, merged=bool(base))


def with_dropout(config: Any, dropout: float | None) -> Any:
    for part in (config, config.get_text_config()) if dropout is not None else ():
        for name, value in part.to_dict().items():
            if ("dropout" in name or name.endswith("pdrop")) and type(value) in (int, float):
                setattr(part, name, float(dropout or 0))
    return config


def _merged(net: Any, folder: str) -> tuple[Any, tuple[str, ...]]:
    """The model with the folder's adapter merged in, and the prefixes of the layers that the adapter replaced."""
    from peft import PeftModel

    adapted = PeftModel.from_pretrained(net, folder)
    replaced = tuple(f"{layer}." for layer in adapted.active_peft_config.modules_to_save or ())
    return adapted.merge_and_unload().requires_grad_(True), replaced


def _fits(config: Any) -> str:
    import transformers

    mappings = {
        "MaskedLM": transformers.MODEL_FOR_MASKED_LM_MAPPING,
        "CausalLM": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        "Classifier": transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    }
    tasks = [f"--model {task}" for task, mapping in mappings.items() if type(config) in mapping]
    if tasks and not config.is_encoder_decoder:
        return f"Use {' or '.join(tasks)}, or another --model.name."
    return "Choose an encoder such as BERT or a decoder such as GPT-2, or write a cfl.Task for it."
