"""Continue a prompt with the likeliest token, again and again."""

import torch
from torch import Tensor

from labkit.errors import LabError
from labkit.extras.models.evaluating.export import Export
from labkit.extras.models.running.model import Model
from labkit.extras.models.running.texts import windows
from labkit.progress import progress_bar

_PROMPT_TOKENS = 256
_FEWEST, _MOST = 4, 16  # new tokens
_SCORED_FOR_EACH = 128  # a new token is a pass over all weights, and costs about this many scored


def prompt_ids(model: Model, prompt: str) -> Tensor:
    if not isinstance(prompt, str):
        raise LabError(f"prompt is a {type(prompt).__name__}. Give a few words.")
    ids = model.tokenizer(prompt, return_tensors="pt", verbose=False).input_ids
    most = min(_PROMPT_TOKENS, model.max_window - 1)
    if not 1 <= ids.shape[1] <= most:
        raise LabError(f"The prompt has {ids.shape[1]:,} tokens. Give 1 to {most}.")
    if ids.shape[1] > 1:
        windows(model, [prompt], most, most, "prompt")  # refuses tokens that the model lacks
    return ids


def continuation(export: Export, prompt: Tensor, scored_tokens: int) -> str:
    """No layer or key is kept between tokens, so that memory stays that of one block."""
    model, ids = export.model, prompt
    count = min(max(scored_tokens // _SCORED_FOR_EACH, _FEWEST), _MOST)
    count = min(count, model.max_window - ids.shape[1])
    for _ in progress_bar(range(count), "Generating", unit="token"):
        flow = model.enter(ids)
        for stage in model.stages:
            with export.served(stage):
                flow = model.step(stage, flow)
        logits = model.logits(flow, slice(-1, None))[0]
        if logits.isnan().any() or int(logits.argmax()) == model.tokenizer.eos_token_id:
            break
        ids = torch.cat([ids, logits.argmax().reshape(1, 1)], 1)
    # Some tokenizers drop the space before a word that is decoded alone.
    start, whole = (model.tokenizer.decode(part[0].tolist()) for part in (prompt, ids))
    return str(whole.removeprefix(start))
