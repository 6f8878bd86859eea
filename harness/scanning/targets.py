"""The models that the command line can name: `file.py:function` and `hf:NAME`."""

import codecs
import contextlib
import importlib
import io
import random
import sys
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from ..core.errors import UsageError, describe, require
from ..core.heap import importing
from ..core.origins import raised_at
from ..core.records import Cell
from ..implementations.loading import load_function
from ..inputs.logit_files import SAFE_TORCH

HUB = "hf:"
# Before it, a config could name code to import despite trust_remote_code=False: CVE-2026-4372.
SAFE_TRANSFORMERS = (5, 3)


@importing()
def prepare(from_the_hub: bool) -> None:
    """Import what a target needs. It changes the process for good, so call it only in a child."""
    torch = require("torch", "torch")
    if not from_the_hub:
        return
    # A config can ask transformers for kernels from the hub, which this package would import.
    sys.modules["kernels"] = None  # type: ignore[assignment]
    if torch.__version__ < SAFE_TORCH:
        torch.load = _refuse_pickles
    version = require("transformers", "transformers").__version__
    if tuple(map(int, version.split(".")[:2])) < SAFE_TRANSFORMERS:
        raise UsageError(
            f"A model's files can run code in transformers {version}. Upgrade to "
            f"{'.'.join(map(str, SAFE_TRANSFORMERS))} or newer."
        )


def _refuse_pickles(*arguments: Any, **keywords: Any) -> NoReturn:
    raise UsageError(
        f"its weights are pickled, and could run code in a PyTorch older than {SAFE_TORCH}. "
        "Upgrade, or use a model with safetensors"
    )


def load(asked: Cell, dtype: str | None) -> tuple[Any, Any, str | None, Any]:
    """The model, its inputs, any dtype that it must still be cast to, and any trusted model."""
    target, trusted = asked.implementation, None
    if asked.against and asked.against.startswith(HUB):
        trusted, _ = _from_the_hub(asked.against, replace(asked, attention=None), "float32")
    elif asked.against:
        trusted = _made_by(asked.against)
        trusted = trusted[0] if isinstance(trusted, tuple | list) else trusted
    if target.startswith(HUB):
        return *_from_the_hub(target, asked, dtype), None, trusted
    options = {"text": asked.text, "attention": asked.attention, "device": asked.settings.device}
    for name in (name for name, value in options.items() if value is not None):
        raise UsageError(f"--{name} is for hf:NAME. A function makes its own model and inputs.")
    made = _made_by(target)
    if not isinstance(made, tuple | list) or len(made) != 2:
        raise UsageError(f"{target} must return (model, inputs), not {type(made).__name__}.")
    return made[0], made[1], dtype, trusted


def _made_by(target: str) -> Any:
    """Under one seed, so that a replay, and a port's original, have the same random values."""
    for seed in (random.seed, np.random.seed, require("torch", "torch").manual_seed):
        seed(0)
    function = load_function(target)
    try:
        return function()
    except (Exception, SystemExit) as error:
        raise UsageError(f"{target} raised {describe(error)}, at {raised_at(error)}") from None


def _usual_text() -> str:
    """The Zen of Python, by Tim Peters, which every Python has."""
    with contextlib.redirect_stdout(io.StringIO()):
        return codecs.decode(importlib.import_module("this").s, "rot13")


def _from_the_hub(target: str, asked: Cell, dtype: str | None) -> tuple[Any, Any]:
    """It is loaded in the dtype as its users would load it, so some parts may stay wider."""
    transformers, torch = require("transformers", "transformers"), require("torch", "torch")
    name, text, device = target.removeprefix(HUB), asked.text, asked.settings.device or "cpu"
    if asked.attention and not asked.attention.isidentifier():  # or it would name a repository
        raise UsageError("--attention is one of transformers' own, such as eager or sdpa.")
    if text is not None and not text.strip():
        raise UsageError("--text is empty.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        named = (getattr(transformers, each, None) for each in config.architectures or ())
        kinds = (
            each
            for each in named
            if isinstance(each, type) and issubclass(each, transformers.PreTrainedModel)
        )
        kind: Any = next(kinds, transformers.AutoModel)
        if getattr(kind, "main_input_name", "input_ids") != "input_ids":
            raise UsageError("it is no text model. Write a function that returns it with inputs")
        # None is the library's default, in the place of any code that the config names.
        config._attn_implementation, config._experts_implementation = asked.attention, None
        model = kind.from_pretrained(
            name,
            config=config,
            use_kernels=False,
            dtype=getattr(torch, dtype) if dtype else "auto",
            trust_remote_code=False,
        ).to(device)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        positions = getattr(config, "max_position_embeddings", None) or sys.maxsize
        longest = min(tokenizer.model_max_length, positions)
        tokens = tokenizer(
            text or _usual_text(), return_tensors="pt", truncation=True, max_length=longest
        ).to(device)
    except Exception as error:
        raise UsageError(f"Cannot load {target}: {describe(error)}") from None
    labels = {"labels": tokens["input_ids"]} if config.is_encoder_decoder else {}
    return model.eval(), {**tokens, **labels}
