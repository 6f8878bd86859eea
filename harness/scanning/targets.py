"""The models that the command line can name: `file.py:function` and `hf:NAME`."""

import codecs
import contextlib
import functools
import importlib
import io
from typing import Any

from ..core.errors import UsageError, describe, require
from ..implementations.loading import load_function
from .scan import Loader

HUB = "hf:"


def loader(target: str, text: str | None) -> Loader:
    if target.startswith(HUB):
        return functools.partial(_from_the_hub, target.removeprefix(HUB), text)
    if text is not None:
        raise UsageError("--text is for hf:NAME. A function returns its own inputs.")
    function = load_function(target)

    def load(dtype: str | None) -> tuple[Any, Any, str | None]:
        try:
            made = function()
        except Exception as error:
            raise UsageError(f"{target} raised {describe(error)}") from None
        if not isinstance(made, tuple | list) or len(made) != 2:
            raise UsageError(f"{target} must return (model, inputs), not {type(made).__name__}.")
        return made[0], made[1], dtype

    return load


def _usual_text() -> str:
    """The Zen of Python, by Tim Peters, which every Python has."""
    with contextlib.redirect_stdout(io.StringIO()):
        return codecs.decode(importlib.import_module("this").s, "rot13")


def _from_the_hub(name: str, text: str | None, dtype: str | None) -> tuple[Any, Any, None]:
    """It is loaded in the dtype as its users would load it, so some parts may stay wider."""
    transformers, torch = require("transformers", "transformers"), require("torch", "torch")
    if text is not None and not text.strip():
        raise UsageError("--text is empty.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    safe = {"trust_remote_code": False}
    try:
        config = transformers.AutoConfig.from_pretrained(name, **safe)
        named = (getattr(transformers, each, None) for each in config.architectures or ())
        kinds = (
            each
            for each in named
            if isinstance(each, type) and issubclass(each, transformers.PreTrainedModel)
        )
        kind: Any = next(kinds, transformers.AutoModel)
        if getattr(kind, "main_input_name", "input_ids") != "input_ids":
            raise UsageError("it is no text model. Write a function that returns it with inputs")
        model = kind.from_pretrained(name, dtype=getattr(torch, dtype) if dtype else "auto", **safe)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **safe)
        longest = getattr(config, "max_position_embeddings", None)
        inputs = dict(
            tokenizer(
                text or _usual_text(), return_tensors="pt", truncation=True, max_length=longest
            )
        )
    except Exception as error:
        raise UsageError(f"Cannot load {HUB}{name}: {describe(error)}") from None
    if config.is_encoder_decoder:
        inputs["labels"] = inputs["input_ids"]
    return model.eval(), inputs, None
