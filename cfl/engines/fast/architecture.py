"""The parts of a stock Hugging Face masked LM under common names, and the check that a model is stock."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn


@dataclass(frozen=True)
class Block:
    """One encoder layer. Each `*_dropout` is a rate."""

    query: nn.Linear
    key: nn.Linear
    value: nn.Linear
    attention_dropout: float
    mix: nn.Linear
    mix_dropout: float
    mix_norm: nn.LayerNorm
    up: nn.Linear
    activation: Callable[[Tensor], Tensor]
    down: nn.Linear
    down_dropout: float
    down_norm: nn.LayerNorm


@dataclass(frozen=True)
class Head:
    dense: nn.Linear
    activation: Callable[[Tensor], Tensor]
    norm: nn.LayerNorm
    decoder: nn.Linear


@dataclass(frozen=True)
class Architecture:
    words: nn.Embedding
    positions: nn.Embedding
    token_types: nn.Embedding | None
    norm: nn.LayerNorm
    dropout: float
    blocks: list[Block]
    heads: int
    head: Head
    position_pad: int | None
    """RoBERTa numbers positions from this id + 1, and skips pieces that have it."""

    @classmethod
    def of(cls, net: Any) -> Architecture:
        """Read a model that `why_not_stock` has passed."""
        base, kind = net.base_model, net.config.model_type
        embeddings = base.embeddings
        if kind == "distilbert":
            blocks = [_distilbert_block(layer) for layer in base.transformer.layer]
            head = Head(net.vocab_transform, net.activation, net.vocab_layer_norm, net.vocab_projector)
        elif kind == "roberta":
            blocks = [_bert_block(layer) for layer in base.encoder.layer]
            head = Head(net.lm_head.dense, nn.functional.gelu, net.lm_head.layer_norm, net.lm_head.decoder)
        else:
            blocks = [_bert_block(layer) for layer in base.encoder.layer]
            top, decoder = net.cls.predictions.transform, net.cls.predictions.decoder
            head = Head(top.dense, top.transform_act_fn, top.LayerNorm, decoder)
        return cls(
            words=embeddings.word_embeddings,
            positions=embeddings.position_embeddings,
            token_types=getattr(embeddings, "token_type_embeddings", None),
            norm=embeddings.LayerNorm,
            dropout=embeddings.dropout.p,
            blocks=blocks,
            heads=net.config.num_attention_heads,
            head=head,
            position_pad=embeddings.padding_idx if kind == "roberta" else None,
        )


def _bert_block(layer: Any) -> Block:
    attention, mix, output = layer.attention.self, layer.attention.output, layer.output
    return Block(
        *(attention.query, attention.key, attention.value, attention.dropout.p),
        *(mix.dense, mix.dropout.p, mix.LayerNorm),
        *(layer.intermediate.dense, layer.intermediate.intermediate_act_fn),
        *(output.dense, output.dropout.p, output.LayerNorm),
    )


def _distilbert_block(layer: Any) -> Block:
    attention, ffn = layer.attention, layer.ffn
    return Block(
        *(attention.q_lin, attention.k_lin, attention.v_lin, attention.dropout.p),
        *(attention.out_lin, 0.0, layer.sa_layer_norm),
        *(ffn.lin1, ffn.activation),
        *(ffn.lin2, ffn.dropout.p, layer.output_layer_norm),
    )


def why_not_stock(net: Any) -> str | None:
    """What makes `net` compute something other than the fast engine's network, or None if nothing does."""
    name = type(net).__name__
    known = ("BertForMaskedLM", "DistilBertForMaskedLM", "RobertaForMaskedLM")
    if name not in known or type(net) is not getattr(transformers, name):
        return f"{name} is not a stock BERT, DistilBERT or RoBERTa masked LM"
    if getattr(net.config, "is_decoder", False) or getattr(net.config, "is_causal", False):
        return "the model's attention is causal"
    if net.config.num_hidden_layers < 1:
        return "the model has no encoder layer"
    with torch.device("meta"):
        stock = dict(type(net)(copy.deepcopy(net.config)).named_modules(remove_duplicate=False))
    parts = dict(net.named_modules(remove_duplicate=False))
    for path in sorted(stock.keys() | parts.keys()):
        if _outline(parts.get(path)) != _outline(stock.get(path)):
            return f"{path or name} differs from what the model's config builds"
    return _why_not_plain_parameters(net)


def _outline(part: nn.Module | None) -> tuple[Any, ...]:
    if part is None:
        return ()
    shapes = {name: parameter.shape for name, parameter in part.named_parameters(recurse=False)}
    options = [
        getattr(part, name, None) for name in ("max_norm", "scale_grad_by_freq", "scaling", "is_causal")
    ]
    return type(part), shapes, options


def _why_not_plain_parameters(net: Any) -> str | None:
    dtypes = {parameter.dtype for parameter in net.parameters()}
    if dtypes not in ({torch.float32}, {torch.float64}):
        return "the weights are not all float32 or all float64"
    head = Architecture.of(net).head
    if isinstance(head.activation, nn.Module) and list(head.activation.parameters()):
        return "the activation has parameters"
    layers = [
        part
        for _, part in net.named_modules(remove_duplicate=False)
        if isinstance(part, nn.Linear | nn.LayerNorm | nn.Embedding)
    ]
    uses: Counter[Tensor] = Counter(parameter for layer in layers for parameter in layer.parameters())
    uses[head.decoder.weight] -= head.decoder.weight is net.get_input_embeddings().weight
    if max(uses.values()) > 1:
        return "layers other than the word embeddings and the decoder share parameters"
    return None
