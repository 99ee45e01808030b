"""A tiny granitemoe GGUF with random weights, a toy vocabulary and a chat template."""

import math
from pathlib import Path

import numpy as np

from dsv41_stream.common.atomic import replacing
from dsv41_stream.tools.common.gguf_writer import Entry, write_gguf
from dsv41_stream.tools.demo import granite_layout
from dsv41_stream.tools.synth.vocabulary import toy_vocabulary
from dsv41_stream.tools.synth.weights import Tensor, payload

END = "<|end_of_text|>"
SPECIAL_TOKENS = ["<|start_of_role|>", "<|end_of_role|>", "<|tool_call|>"]
TEMPLATE = (
    "{%- if tools %}<|start_of_role|>tools<|end_of_role|>{{ tools | tojson }}<|end_of_text|>\n"
    "{% endif %}{% for message in messages %}"
    "<|start_of_role|>{{ message['role'] }}<|end_of_role|>{{ message['content'] }}<|end_of_text|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}"
)
GEOMETRY = {
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "max_position_embeddings": 8192,
    "attention_multiplier": 0.125,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.75,
    "logits_scaling": 0.5,
    "tie_word_embeddings": True,
}


def toy_tokens():
    """The tokens (END first, SPECIAL_TOKENS last) and their merges."""
    toy = toy_vocabulary()
    plain = [token for i, token in enumerate(toy.tokens) if i not in toy.added]
    return [END, *plain, *SPECIAL_TOKENS], toy.merges


def write_narrow_granite(path, *, seed=0, weight_type="Q8_0", template=TEMPLATE, **geometry):
    """`geometry` overrides GEOMETRY, by the names of config.json."""
    tokens, merges = toy_tokens()
    config = granite_layout.GraniteConfig(vocab_size=len(tokens), **GEOMETRY | geometry)
    types = [3 if token in (END, *SPECIAL_TOKENS) else 1 for token in tokens]
    keys = granite_layout.metadata(config, "Random weights, narrow granite") | {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": np.array(types, "<i4"),
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": template,
    }
    entries = []
    for name, shape, exact, *_ in granite_layout.tensors(config):
        std, mean = (0.25, 1.0) if len(shape) == 1 else (1 / math.sqrt(shape[-1]), 0.0)
        tensor = Tensor(name, shape, "F32" if exact else weight_type, std, mean)
        entries.append(Entry(name, shape, tensor.type, payload(tensor, seed)))
    with replacing(path) as out:
        write_gguf(out, keys, entries)
    return Path(path)
