"""Tiny random models with a tokenizer of single bytes, and rows for them."""

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCABULARY_SIZE = 256 + len(SPECIAL_TOKENS)


def byte_tokenizer():
    symbols = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")


def tiny_config(model_type, **settings):
    shape = {
        "vocab_size": VOCABULARY_SIZE,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 512,
        "initializer_range": 0.2,  # large enough for attention to matter
        "bos_token_id": 0,
        "eos_token_id": 0,
        "pad_token_id": None,
    }
    if model_type == "gpt2":
        shape |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0}
    else:
        shape |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    return AutoConfig.for_model(model_type, **shape | settings)


def save_tiny_model(folder, model_type, *, weights=True, **settings):
    config = tiny_config(model_type, **settings)
    torch.manual_seed(0)
    (AutoModelForCausalLM.from_config(config) if weights else config).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def token_rows(*shapes):
    """Each shape is a row's length and how many of its last tokens are labelled."""
    random = np.random.default_rng(0)
    rows = []
    for length, labelled in shapes:
        ids = random.integers(len(SPECIAL_TOKENS), VOCABULARY_SIZE, length).tolist()
        rows.append({"input_ids": ids, "labels": [-100] * (length - labelled) + ids[length - labelled :]})
    return rows
