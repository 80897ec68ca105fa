"""`spark.predict`: a model's output as a new column."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyspark.sql import functions, types
from torch import Tensor, nn
from torch.utils.data import default_collate

from outsize.data.arrays import read_in
from outsize.data.errors import DataError, check_count
from outsize.data.formats.picking import Picker, Picks
from outsize.data.loading.autotune import usable_cores
from outsize.data.shaping import Shaping
from outsize.memory.budget import budget
from outsize.memory.sizes import parse_limit
from outsize.runtime import shipping
from outsize.runtime.frameworks import framework_of
from outsize.runtime.trees import moved
from outsize.spark import executors
from outsize.spark.columns import numbered, picks_of, quoted

_FOR_IMAGES = ("size", "channels", "channels_last", "raw")


def predict(
    model: nn.Module,
    dataframe: Any,
    *,
    input: str | Sequence[str],
    output: str = "prediction",
    batch_size: int = 256,
    open_options: Mapping[str, Any] | None = None,
    transform: Callable[[Any], Any] | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    memory: int | str = "auto",
    device: str | torch.device | None = None,
) -> Any:
    """The DataFrame with one more column: the model's output for each row, as a flat array of floats.

    ```python
    scored = outsize.spark.predict(run.model, frame, input="features")
    ```

    Args:
        model: A torch module or a Keras model. It runs in evaluation mode, and gives a tensor or a list with a
            row for each sample.
        dataframe: The rows to predict for. Nothing runs until an action on the result.
        input: A column, or several to join into a vector, as for `spark.fit`.
        output: The new column's name.
        batch_size: The most rows that go through at once.
        open_options: Those that `spark.fit` was given, so that images are read alike.
        transform: Makes a sample of a sample, which is a dict with the key `"input"`.
        collate_fn: Makes a batch of such samples. For arrays of varying length, give `outsize.data.unstacked`.
        memory: For each task. By default its part of `spark.executor.pyspark.memory`, or of what its machine has.
        device: By default, the GPU that Spark has given to the task, if any.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`predict` takes a model and then a DataFrame, not an object of type {type(model).__name__}.")
    picks = picks_of(dataframe, input)
    check_count("batch_size", batch_size, least=1)
    parse_limit(memory)
    shaping = Shaping(**{name: value for name, value in (open_options or {}).items() if name in _FOR_IMAGES})
    if output in dataframe.columns:
        raise ValueError(f"The DataFrame has a column {output!r:.60} already. Give `output` another name.")
    settings = dataframe.sparkSession.conf
    cores = int(settings.get("spark.executor.cores", "0")), int(settings.get("spark.task.cpus", "1"))
    task = shipping.packed(
        functools.partial(_scored, model, picks, shaping, batch_size, transform, collate_fn, memory, device, cores)
    )
    names = [f"kept_{at}" for at in range(len(dataframe.columns))]
    kept = [functions.col(quoted(name)).alias(plain) for name, plain in zip(dataframe.columns, names, strict=True)]
    schema = types.StructType(list(dataframe.select(*kept).schema)).add("scores", types.ArrayType(types.FloatType()))
    scored = dataframe.select(*kept, *numbered(dataframe, picks)).mapInArrow(
        executors.without_address_limit(_run, task), schema
    )
    return scored.toDF(*dataframe.columns, output)


def _run(task: list[bytes], batches: Iterator[Any]) -> Iterator[Any]:
    return shipping.unpacked(task)(batches)


def _scored(
    model: nn.Module,
    picks: Picks,
    shaping: Shaping,
    batch_size: int,
    transform: Callable[[Any], Any] | None,
    collate_fn: Callable[[list[Any]], Any] | None,
    memory: int | str,
    device: str | torch.device | None,
    cores: tuple[int, int],
    batches: Iterator[Any],
) -> Iterator[Any]:
    place = torch.device("cpu") if str(device) == "cpu" else executors.task_gpu() or torch.device(device or "cpu")
    if memory == "auto" and place.type == "cpu":
        memory = executors.task_limit() or f"{80 * min(1, cores[1] / (cores[0] or usable_cores())):.6f}%"
    scope, picker = budget(memory, device=place), Picker(picks, None, unwraps=False)
    with scope:
        model.eval().to(place)
    for batch in batches:
        names = batch.schema.names[-len(picks.fields) :]
        for part in (batch.slice(at, batch_size) for at in range(0, len(batch), batch_size)):
            with scope, torch.no_grad():
                rows = part.select(names).rename_columns(picks.fields).to_pylist()
                samples = [read_in(shaping.shape(picker.pick(row, "a row"), "a row", None)) for row in rows]
                inputs = moved(_collated(list(map(transform, samples)) if transform else samples, collate_fn), place)
                column = _as_column(framework_of(model).call(model, inputs, training=False), len(part))
            yield part.drop_columns(names).append_column("scores", column)


def _collated(samples: list[Any], collate_fn: Callable[[list[Any]], Any] | None) -> Any:
    try:
        batch = (collate_fn or default_collate)(samples)
    except RuntimeError as error:
        raise DataError(
            f"The rows cannot be stacked: {error}. Give a `collate_fn`, such as `outsize.data.unstacked`."
        ) from error
    return batch["input"] if isinstance(batch, Mapping) else batch


def _as_column(outputs: Any, rows: int) -> Any:
    if not isinstance(outputs, Tensor | list) or len(outputs) != rows:
        raise TypeError(f"For {rows} rows, the model has to give a tensor or a list with {rows} entries.")
    arrays = (
        outputs.float().cpu().reshape(rows, -1).numpy()
        if isinstance(outputs, Tensor)
        else [each.float().cpu().reshape(-1).numpy() for each in outputs]
    )
    return pa.ListArray.from_arrays(np.cumsum([0, *map(len, arrays)], dtype=np.int32), np.concatenate(arrays))
