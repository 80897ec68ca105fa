"""`export`."""

import dataclasses
import functools
import os
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

from outsize.data.errors import import_extra
from outsize.memory import room
from outsize.memory.budget import Budget, BudgetOptions, resolve
from outsize.memory.errors import BudgetError
from outsize.memory.tiers.disk import choose_folder
from outsize.parallel.comm import launching
from outsize.parallel.errors import RankError
from outsize.parallel.resources import for_all_sharers, own_share
from outsize.runtime import shipping
from outsize.serving import batch_trees
from outsize.serving.errors import ExportError
from outsize.serving.exported import CARD_VERSION
from outsize.serving.exporting.exporter import ONNX_LIBRARIES, Export, Exporter
from outsize.serving.exporting.preparation import with_preparation
from outsize.serving.loaded_model import LoadedModel, module_of
from outsize.serving.loading import Model, open_model


def export(
    model: Model,
    example: Any,
    path: str | os.PathLike[str],
    *,
    dynamic: Sequence[int] | None = None,
    tolerance: float | None = None,
    trust_code: bool = False,
    memory: int | str | Budget = "auto",
) -> Export:
    """Export a model in evaluation mode, run the export at several shapes, and keep it only if it gives the same.

    ```python
    print(outsize.export(model, images[:2], "model.onnx"))
    ```

    Args:
        model: A torch module or a Keras model on any device, a predictor, or a path that `load` takes. A job's
            transforms become part of the export, if torch can trace them.
        example: A small batch of inputs, as `predict` takes them: a tensor, or a tuple or a dict of them.
            `None` takes one from the job.
        path: Ends in `.onnx`, or in `.pt2` for `torch.export`.
        dynamic: The dimensions of the input that may vary. By default the batch's, and each that the model lets vary.
        tolerance: The largest difference, as a share of the largest output. By default 1e-4 for float32.
        trust_code: As for `load`.
        memory: A limit for this process and the exporter's together, or a budget whose limit on the host counts.

    Raises:
        ExportError: It cannot be exported, or the export differs. A file that was at `path` is as it was.
        BudgetError: There is no room for the exporter, or for ONNX Runtime to check the smallest example.
    """
    if (path := Path(path).expanduser()).suffix not in (".onnx", ".pt2"):
        raise ValueError(f"`path` has to end in .onnx, or in .pt2 for torch.export, and is {str(path)!r:.80}.")
    for library in ONNX_LIBRARIES if path.suffix == ".onnx" else ():
        import_extra(library, "onnx")
    scope, _ = resolve(memory)
    on_host = _options_for_the_host(scope, is_bare=scope is not memory)
    if isinstance(model, str | os.PathLike):
        with scope:
            model = open_model(LoadedModel, model, scope, trust_code=trust_code)
    predictor = model if isinstance(model, LoadedModel) else LoadedModel(model)
    module, cause = module_of(predictor, "Exporting"), "the job is not here" * predictor.card.has_transform
    write = functools.partial(_write, path=path, dynamic=dynamic, tolerance=tolerance, on_host=on_host)
    if predictor.preprocessing:
        try:
            with predictor.evaluating():
                whole, raw = with_preparation(predictor, example)
            opening = {name: each for name, each in predictor.card.opening.items() if name != "pad" or whole is module}
            return write(
                whole, raw, _card(predictor) | {"has_transform": False, "opening": _opening(predictor, opening)}
            )
        except ExportError as error:
            cause = f"{error.cause.rstrip('.'):.160}"
    if example is None and (example := predictor.example()) is not None:
        with predictor.evaluating():
            example = predictor.prepared(example)
    result = write(module, example, _card(predictor))
    if cause:
        result = dataclasses.replace(result, left_out=cause)
        warnings.warn(f"{path.name} lacks the job's transform: {cause}. `load` it with the `job`.", stacklevel=2)
    return result


def _card(predictor: LoadedModel) -> dict[str, Any]:
    card = predictor.card
    about = {"version": CARD_VERSION, "classes": predictor.classes, "has_transform": card.has_transform}
    return about | {
        "opening": _opening(predictor, card.opening),
        "table": card.table,
        "has_pack_transform": card.has_pack_transform,
    }


def _opening(predictor: LoadedModel, opening: dict[str, Any]) -> dict[str, Any]:
    return {"channels_last": predictor.has_channels_last} | opening


def _write(
    module: nn.Module,
    example: Any,
    card: dict[str, Any],
    *,
    path: Path,
    dynamic: Sequence[int] | None,
    tolerance: float | None,
    on_host: BudgetOptions,
) -> Export:
    inputs = batch_trees.named(example := _checked_example(example, dynamic), "input")
    card = card | {"inputs": list(inputs), "shapes": [list(each.shape) for each in inputs.values()]}
    path.parent.mkdir(parents=True, exist_ok=True)
    held = psutil.Process().memory_info().rss
    budget_options = own_share(on_host, None, 1, held)
    with (
        tempfile.TemporaryDirectory(dir=path.parent, prefix=".export-") as staging,
        launching.private_folder(choose_folder(budget_options.spill_dir)) as folder,
    ):
        dims = None if dynamic is None else sorted(set(dynamic))
        shipping.write_task(
            Exporter(module, example, Path(staging, path.name), dims, tolerance, card, budget_options), folder
        )
        try:
            result = launching.launch(folder, 1, device=torch.device("cpu"))
        except RankError as error:
            raise ExportError(error.what if error.rank is None else f"The exporter {error.what}") from None
        except BudgetError as error:
            raise for_all_sharers(error, 1, held, "The exporter shares the limit with this process") from None
        for file in sorted(Path(staging).iterdir(), key=lambda each: each.name == path.name):  # Any weights first.
            file.replace(path.with_name(file.name))
    return dataclasses.replace(result, path=path)


def _options_for_the_host(scope: Budget, *, is_bare: bool) -> BudgetOptions:
    """A bare limit is the host's here, even where a GPU is in use."""
    limit = scope.options.limit if is_bare or scope.device.type == "cpu" else scope.options.host_limit
    return BudgetOptions(
        (limit == "auto" and room.enclosing_limit()) or limit, False, "cpu", "auto", scope.options.spill_dir
    )


def _checked_example(example: Any, dynamic: Sequence[int] | None) -> Any:
    tensors = batch_trees.tensors_of(
        example := batch_trees.map_tensors(lambda each: each.detach().cpu().clone(), example)
    )
    if not tensors or not tensors[0].dim() or not tensors[0].numel():
        raise ValueError("`example` is a small batch of inputs: a tensor or an array, or a tuple or a dict of them.")
    if dynamic is not None and not all(dim in range(tensors[0].dim()) for dim in dynamic):
        raise ValueError(
            f"`dynamic` lists dimensions of the example, from 0 to {tensors[0].dim() - 1}, not {dynamic!r:.60}."
        )
    return example
