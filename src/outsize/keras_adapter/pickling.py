"""Keras's models and settings on their way to another process."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any


def reduce(model: Any) -> Any:
    return _model, (_own_objects(model), *model.__reduce__())


def _own_objects(model: Any) -> dict[str, Any]:
    """Keras saves classes and functions by name, and the other process has not run the code that defines them."""
    found = [*model._flatten_layers(), getattr(model, "optimizer", None), getattr(model, "loss", None)]
    found += [getattr(layer, name, None) for layer in found for name in ("activation", "function")]
    found += [getattr(getattr(model, "_compile_metrics", None), "_user_metrics", None)]
    flat = [each for each in sys.modules["keras"].tree.flatten(found) if each is not None]
    code = [each if hasattr(each, "__name__") else type(each) for each in flat]
    return {each.__name__: each for each in code if not each.__module__.startswith(("keras.", "builtins"))}


def _model(own_objects: dict[str, Any], load: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    with sys.modules["keras"].saving.custom_object_scope(own_objects):
        return load(*arguments)


def global_settings() -> Callable[[], None] | None:
    if (config := getattr(sys.modules.get("keras"), "config", None)) is None:
        return None
    return functools.partial(_set, config.floatx(), config.dtype_policy().name, config.image_data_format())


def _set(floatx: str, dtype_policy: str, image_data_format: str) -> None:
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    keras.config.set_floatx(floatx)
    keras.config.set_dtype_policy(dtype_policy)
    keras.config.set_image_data_format(image_data_format)
