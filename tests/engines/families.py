"""Tiny random models of many families, under tasks that read Hugging Face's own logits from a padded batch."""

import numpy as np
import peft
import torch
import transformers
from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward

from cfl.data.base import ranges
from cfl.data.tokens import IGNORE, PackedText
from cfl.tasks.text import TextTask
from tests.engines.fast_cases import END, PAD, START

GROUPED = {"num_key_value_heads": 2, "head_dim": 6}
WINDOW = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
ENCODERS = {
    "bert": {},
    "roberta": {},
    "distilbert": {"hidden_dim": 20},
    "electra": {"embedding_size": 8},
    "albert": {"embedding_size": 8},
    "modernbert": {"local_attention": 4, "global_attn_every_n_layers": 2, "classifier_pooling": "mean"},
}
DECODERS = {
    "gpt2": {},
    "llama": GROUPED,
    "qwen3": GROUPED | WINDOW | {"use_sliding_window": True},
    "gemma": GROUPED,
    "gemma2": GROUPED | WINDOW | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": GROUPED | WINDOW,
}
RELATIVES = {
    "xlm-roberta": {},
    "camembert": {},
    "data2vec-text": {},
    "ernie": {},
    "mistral": GROUPED | {"sliding_window": 3},
    "qwen2": GROUPED,
    "gpt_neox": {"hidden_size": 32},
    "phi": {"hidden_size": 32},
    "phi3": {},
    "olmo2": {},
    "granite": {"logits_scaling": 3.0},
    "opt": {"ffn_dim": 20, "word_embed_proj_dim": 24},
}
MASKED = [*ENCODERS, "xlm-roberta", "camembert", "data2vec-text", "ernie", "fnet", "convbert", "deberta-v2"]


def capped(module, query, key, value, mask, **options):
    """Gemma 2's own attention. Its float32 softmax would turn a padded row of float64's minimum into NaN."""
    return eager_attention_forward(module, query, key, value, mask.clamp(min=-1e30), **options)


transformers.AttentionInterface.register("capped", capped)
transformers.AttentionMaskInterface.register("capped", transformers.masking_utils.eager_mask)


class Padded(TextTask):
    has_accuracy = True

    def __init__(self, net, objective):
        super().__init__()
        self.net, self.objective = net, objective

    def packed(self, table, rows, keys):
        if self.objective == "masked":
            return table.packed(rows, keys)
        lengths = table.lengths(rows)
        if self.objective == "causal":
            at = ranges(table.offsets[rows], lengths - 1)
            return PackedText(table.tokens[at], table.tokens[at + 1], lengths - 1)
        labels, ends = np.full(lengths.sum(), IGNORE), np.cumsum(lengths)
        labels[ends - lengths if self.net.config.model_type in MASKED else ends - 1] = rows % 3
        return PackedText(table.tokens[ranges(table.offsets[rows], lengths)], labels, lengths)

    def expected_terms(self, table, lengths):
        return lengths - 1 if self.objective == "causal" else np.ones_like(lengths)

    def make_batch(self, data, rows, key):
        return self.packed(data.table, rows, key).padded(PAD)

    def forward(self, batch):
        logits = self.net(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        return logits if logits.dim() == 2 else logits[batch["labels"] != IGNORE]


def task(family, classifier=False, lora=False, dtype=torch.float64, dropout=0.0, **options):
    """Every parameter is moved off its first value, so that no bias or LoRA matrix is 0 and no gain is 1."""
    shape = {"vocab_size": 40, "hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
    shape |= {"intermediate_size": 20, "max_position_embeddings": 40, "num_labels": 3}
    shape |= {
        "pad_token_id": PAD,
        "bos_token_id": START,
        "eos_token_id": END,
        "cls_token_id": START,
        "sep_token_id": END,
    }
    config = transformers.AutoConfig.for_model(
        family, **shape | (ENCODERS | DECODERS | RELATIVES).get(family, {}) | options
    )
    for name, value in config.to_dict().items():
        if ("dropout" in name or name.endswith("pdrop")) and isinstance(value, int | float):
            setattr(config, name, dropout)
    objective = "label" if classifier else "masked" if family in MASKED else "causal"
    head = {"label": "SequenceClassification", "masked": "MaskedLM", "causal": "CausalLM"}[objective]
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        net = getattr(transformers, f"AutoModelFor{head}").from_config(
            config, attn_implementation="capped" if family == "gemma2" else None
        )
        if lora:
            adapter = peft.LoraConfig(r=2, target_modules="all-linear", fan_in_fan_out=family == "gpt2")
            peft.inject_adapter_in_model(adapter, net)
        for parameter in net.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return Padded(net, objective).to(dtype).train()
