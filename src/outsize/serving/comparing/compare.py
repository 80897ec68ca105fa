"""`compare`."""

import copy
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from outsize.memory.budget import Budget, resolve
from outsize.runtime.notebooks import ShownAsPrinted
from outsize.serving import batch_trees
from outsize.serving.closeness import gaps, scale_of, usual_tolerance
from outsize.serving.comparing.causes import Inquiry
from outsize.serving.comparing.matching import distance, laid_out_as
from outsize.serving.comparing.sides import Dump, Side, read_arrays, side_of
from outsize.serving.loaded_model import LoadedModel
from outsize.serving.loading import Model, open_model, predictor_for
from outsize.serving.predicting.inputs import Inputs, Rebatcher
from outsize.training.card import Card

_BATCH_BYTES, _MOST_IN_A_BATCH, _MOST_SHOWN = 2**20, 32, 12


@dataclass(frozen=True, kw_only=True)
class Comparison(ShownAsPrinted):
    """The result of `compare`.

    Attributes:
        matches: Every output is the same, within the tolerance.
        difference: The largest between the outputs, as a share of the largest output.
        count: How many samples were compared.
        samples: The indices of those whose outputs differ, out of `count`.
        other_class: Of those among them whose highest score is another.
        first_difference: The first layer that differs: of `a`, or of `b` if `a` has no layers.
        counterpart: That layer on the other side.
        layer_difference: Between those two, as a share of their largest value.
        cause: `"training-mode"`, `"weights-not-loaded"`, `"transposed-kernel"`, `"channel-order"`, `"input-scale"`,
            `"padding"`, `"epsilon"`, `"labels-off-by-one"`, `"last-activation"`, or `None` if none was found.
        explanation: The evidence for the cause, in words.
        is_constant: Each side gives one output for all inputs, so a match says nothing.
        layers: Each layer's name, and that of the other side's layer that gives the same. Only if they differ.
        notes: What else was noticed, such as a dead model.
    """

    matches: bool
    difference: float
    count: int
    samples: list[int] = field(default_factory=list, repr=False)
    other_class: list[int] = field(default_factory=list, repr=False)
    first_difference: str | None = None
    counterpart: str | None = None
    layer_difference: float | None = None
    cause: str | None = None
    explanation: str = ""
    is_constant: bool = False
    layers: list[tuple[str, str | None]] = field(default_factory=list, repr=False)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        def listed(samples: list[int]) -> str:
            shown = ", ".join(map(str, samples[:_MOST_SHOWN])) + ", ..." * (len(samples) > _MOST_SHOWN)
            return f"{len(samples):,} of {self.count:,}: {shown}"

        if self.matches:
            outputs = f"match for {self.count:,} samples, to {self.difference:.1e}"
        elif self.difference == float("inf"):
            outputs = "differ: their shapes differ"
        else:
            outputs = f"differ: by up to {self.difference:.2g} of the largest"
        layer = f"{self.first_difference!r}" + f", against {self.counterpart!r}" * bool(self.counterpart)
        layer += f", by {self.layer_difference:.2g}" if self.layer_difference else ""
        cause = f"{self.cause}. {self.explanation}" if self.cause else "none of the usual ones"
        rows = [
            ("outputs", outputs),
            ("samples", self.samples and listed(self.samples)),
            ("other class", self.other_class and listed(self.other_class)),
            ("first layer", self.first_difference and layer),
            ("cause", not self.matches and cause),
            *(("note", note) for note in self.notes),
        ]
        return "\n".join(f"{name:<12} {value}" for name, value in rows if value)


def compare(
    a: Model,
    b: Model,
    inputs: Any = None,
    *,
    tolerance: float | None = None,
    model: nn.Module | None = None,
    memory: int | str | Budget = "auto",
    trust_code: bool = False,
) -> Comparison:
    """Tell whether two models give the same, and if not, at which layer they part and why.

    ```python
    print(outsize.compare(model, "model.onnx", images))
    ```

    Modules run where they are and in the mode that they are in, and are left as they were.

    Args:
        a: Whatever `predict` takes, or an `.npz` file of activations.
        b: Likewise.
        inputs: Whatever `predict` takes. By default the `input` in the `.npz` file.
        tolerance: As a share of the largest value. By default 1e-4 for float32.
        model: Each file of bare weights is loaded into a copy of this. By default, of the other side.
        memory: A limit, in any form that `budget` takes.
        trust_code: As for `load`.
    """
    with resolve(memory)[0] as scope, torch.no_grad():
        given = {"a": a, "b": b}
        model = next((each for each in (model, a, b) if isinstance(each, nn.Module)), None)
        opened = {name: _opened(each, model, scope, trust_code) for name, each in given.items()}
        _share_preprocessing([each for each in opened.values() if isinstance(each, LoadedModel)])
        sides = {name: each if isinstance(each, Dump) else side_of(each) for name, each in opened.items()}
        dumps = [each for each in sides.values() if isinstance(each, Dump)]
        if isinstance(inputs, str | os.PathLike) and Path(inputs).suffix == ".npy":
            inputs = read_arrays(Path(inputs))["input"]
        if inputs is None and (inputs := next((each.inputs for each in dumps), None)) is None:
            raise ValueError("Give `inputs`, or save them in the .npz file as `input`.")
        cards = [each.card for each in opened.values() if isinstance(each, LoadedModel)]
        source = Inputs(inputs, next((each for each in cards if each.opening), Card()))
        return _compare(sides, Rebatcher(source.chunks()), tolerance, is_one_batch=bool(dumps))


def _share_preprocessing(predictors: list[LoadedModel]) -> None:
    """An export of a run may lack the transforms that the run has."""
    for lacking in (each for each in predictors if each.card.has_transform and not each.preprocessing):
        lacking.preprocessing = next(filter(None, (each.preprocessing for each in predictors)), None)


def _opened(given: Model, model: nn.Module | None, scope: Budget, trust_code: bool) -> LoadedModel | Dump:
    if not isinstance(given, str | os.PathLike):
        return copy.copy(predictor_for(given, None, scope))
    if (path := Path(given).expanduser()).suffix == ".npz":
        return Dump(path)
    is_bare = path.suffix not in (".onnx", ".pt2", ".keras") and not (trust_code and path.is_dir())
    return open_model(LoadedModel, path, scope, model=copy.deepcopy(model) if is_bare else None, trust_code=trust_code)


def _compare(sides: dict[str, Side], rebatcher: Rebatcher, tolerance: float | None, is_one_batch: bool) -> Comparison:
    notes, count, worst, worst_batch, samples, other_class = list[str](), 0, 0.0, None, list[int](), list[int]()
    first_outputs: dict[str, list[Tensor]] = {}
    varying = set[str]()
    while chunk := rebatcher.peek():
        size = _BATCH_BYTES * len(chunk) // max(1, sum(each.nbytes for each in batch_trees.tensors_of(chunk.inputs)))
        batch = rebatcher.take(2**62 if is_one_batch else max(1, min(size, _MOST_IN_A_BATCH))).inputs
        if not count:
            turned = [name for name, side in sides.items() if side.find_layout(batch)]
            notes += [f"{name} gets the inputs with their channels at the other end." for name in turned]
        outputs = {name: side.outputs(batch) for name, side in sides.items()}
        if tolerance is None:
            tolerance = usual_tolerance([*outputs["a"], *outputs["b"]])
        distances, changed = _by_sample(outputs["a"], outputs["b"], batch_trees.row_count(batch))
        samples += (count + (distances > tolerance).nonzero()[:, 0]).tolist()
        other_class += (count + (changed & (distances > tolerance)).nonzero()[:, 0]).tolist()
        if float(distances.max()) > worst:
            worst, worst_batch = float(distances.max()), batch
        for name, found in (outputs | {"inputs": batch_trees.tensors_of(batch)}).items():
            firsts = first_outputs.setdefault(name, [each[:1] for each in found])
            if any(_varies(first, each) for first, each in zip(firsts, found, strict=True)):
                varying.add(name)
        count += batch_trees.row_count(batch)
    if not count or tolerance is None:
        raise ValueError("`inputs` has no sample.")
    dead = [name for name in sides if name not in varying and "inputs" in varying]
    notes += [f"{' and '.join(dead)}: the output is the same for every input, so the model is dead."] * bool(dead)
    facts: dict[str, Any] = {"difference": worst, "count": count, "is_constant": len(dead) == 2, "notes": notes}
    if not samples:
        return Comparison(matches=True, **facts)
    found_out = (inquiry := Inquiry(sides, worst_batch, tolerance)).finding()
    layer, counterpart, own = found_out.layer, found_out.counterpart, inquiry.names[0]
    gap = distance(layer.value, counterpart.value) if layer and counterpart else None
    pairs = zip(inquiry.traces[own].layers, inquiry.partings[own].partners, strict=True)
    return Comparison(
        matches=False,
        samples=samples,
        other_class=other_class,
        first_difference=layer.name if layer else None,
        counterpart=counterpart.name if counterpart else None,
        layer_difference=None if gap == float("inf") else gap,
        cause=found_out.cause,
        explanation=found_out.text,
        layers=[(each.name, partner.name if partner else None) for each, partner in pairs],
        **facts,
    )


def _by_sample(own: list[Tensor], others: list[Tensor], count: int) -> tuple[Tensor, Tensor]:
    """How far apart the outputs are, and whether the highest score is another."""
    distances, changed = torch.zeros(count, dtype=torch.float64), torch.zeros(count, dtype=torch.bool)
    if not own or not others:
        raise TypeError("Each side has to give tensors or arrays.")
    if len(own) != len(others):
        return distances + torch.inf, changed
    for mine, theirs in zip(own, others, strict=True):
        if (same := laid_out_as(mine, theirs)) is None:
            return distances + torch.inf, changed
        scale = max(scale_of(mine), scale_of(same), 1e-30) if mine.is_floating_point() else 1
        if mine.numel():
            rows = gaps(mine, same).reshape(count if mine.shape[:1] == (count,) else 1, -1)
            distances = distances.maximum(rows.amax(1) / scale)
        if mine is own[0] and mine.dim() == 2 and len(mine) == count and torch.bool not in (mine.dtype, same.dtype):
            changed = mine.argmax(1) != same.argmax(1)
    return distances, changed


def _varies(first: Tensor, batch: Tensor) -> bool:
    if first.shape[1:] != batch.shape[1:]:
        return True
    return bool(batch.numel()) and float(gaps(batch, first.expand_as(batch)).max()) > 1e-6 * scale_of(batch)
