"""Pretrained models, or a skip that says why not."""

import functools

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The harbour town woke slowly. Fishermen carried their nets down to the boats, and the baker set out the first "
    "loaves of the day. By noon the market was full of people who had come from the villages to buy fish, salt and "
    "rope. In the afternoon a storm gathered in the west, and the boats turned for home one after another. The last "
    "of them reached the pier just as the rain began to fall. That evening the whole town met in the hall by the "
    "church, where the mayor thanked the crews and the children sang until it was time for them to go to bed."
)


@functools.cache
def pretrained(name=SMOL, auto=AutoModelForCausalLM):
    """A float32 model and its tokenizer, loaded once. A test that changes the model must copy it first."""
    try:
        return auto.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be had from the Hub or its cache: {str(error).splitlines()[0]}")
