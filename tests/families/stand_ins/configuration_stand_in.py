"""Stands in for a release's own configuration file: Llama's class, which keeps any further key."""

from transformers import LlamaConfig


class Config(LlamaConfig):
    model_type = "stand_in"
