"""`Predictor`: any model behind one face."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from outsize.data.collating import Mismatch
from outsize.data.errors import DataError
from outsize.parallel.spatial.dealer import Dealer
from outsize.runtime.frameworks import framework_of
from outsize.runtime.trees import moved
from outsize.serving import batch_trees
from outsize.serving.calling import call
from outsize.serving.exported import ExportedProgram, OnnxModel
from outsize.serving.geometry.grid_map import GridMap
from outsize.serving.geometry.restoring import Layout
from outsize.serving.preprocessing import Prepared, Preprocessing
from outsize.training.card import Card
from outsize.training.job import Job
from outsize.training.validating import evaluating

_CPU = torch.device("cpu")
# A model that was trained on patches may take only sizes that it can halve several times.
_MULTIPLES = (32, 64)


class LoadedModel:
    """A model that stays in memory, with its preprocessing. Users see it as a `Predictor`.

    Attributes:
        dealer: Set where each sample is dealt among processes.
    """

    dealer: Dealer | None = None

    def __init__(
        self,
        model: Callable[..., Any],
        card: Card | None = None,
        job: Job | None = None,
        device: torch.device | None = None,
        version: str = "1",
    ) -> None:
        self.model, self.card, self.job, self.device, self.version = model, card or Card(), job, device, version
        self.classes = self.card.classes
        self.has_channels_last = bool(self.card.opening.get("channels_last", framework_of(model).channels_last))
        self.preprocessing = None
        if job and self.card.has_transform:
            self.preprocessing = Preprocessing(job, device, has_channels_last=self.has_channels_last)
            _ = self.preprocessing.settings  # Now, so that its trials do not count as a batch's memory.
        self._spatial = slice(1, -1) if self.has_channels_last else slice(2, None)
        self._multiple: int | None = self.card.opening.get("pad")
        dtypes = {each.dtype for each in model.parameters()} if isinstance(model, nn.Module) else set()
        is_onnx_single = isinstance(model, OnnxModel) and set(model.dtypes.values()) == {"float32"}
        self.is_single = is_onnx_single or (torch.float32 in dtypes and torch.float64 not in dtypes)

    def __repr__(self) -> str:
        return f"<Predictor: {type(self.model).__name__}, version {self.version}>"

    def example(self) -> Any:
        """A batch of one input, if the job or the model tells what one is like."""
        if self.job and self.job.data is not None:
            return (self.preprocessing or Preprocessing(self.job)).example()
        if (declared := framework_of(self.model).declared_input(self.model)) and None not in declared[0][1:]:
            return torch.zeros([1, *filter(None, declared[0][1:])], dtype=declared[1])
        return self.model.example() if isinstance(self.model, OnnxModel | ExportedProgram) else None

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode without gradients, for a block. The model then gets its own mode back."""
        is_fixed = isinstance(self.model, ExportedProgram)
        with nullcontext() if is_fixed else evaluating(self.model), torch.no_grad():
            yield

    def check_prepared(self, *, are_raw: bool = False) -> None:
        """If this predictor lacks a transform of the training, refuse raw inputs, and warn of any others."""
        if are_raw and self.card.has_pack_transform:
            raise DataError("The model was trained on a pack that was made with a transform. Pack these files alike.")
        if not self.card.has_transform or self.preprocessing:
            return
        fault = "The model was trained with a transform, which is not here. Give the `job` (--job)"
        if are_raw:
            raise DataError(f"{fault}. If the files need none, open them yourself with `data.open`.")
        warnings.warn(f"{fault}, or apply it to the inputs yourself.", stacklevel=3)

    def prepared(self, inputs: Any) -> Any:
        """A batch as the model itself gets it: transformed, padded and on its device."""
        return self._padded(self._transformed(inputs).input, self._multiple)

    def forward(self, inputs: Any) -> Any:
        """Run one batch from the host to the host, onto the grid that it came on. Call it inside `evaluating`."""
        parts = []
        for outputs, layout, count in self.run(inputs):
            if not any(map(layout.is_grid, batch_trees.tensors_of(outputs))) or (
                count == 1 and not _has_one_row(outputs)
            ):
                parts.append(outputs)
            else:
                parts += layout.restored(outputs, [None] * count)
        return batch_trees.joined(parts)

    def run(self, inputs: Any, affines: list[Any] | None = None) -> list[tuple[Any, Layout, int]]:
        """The model's own outputs, how they lie, and their number of samples. In parts, if they cannot go as one."""
        count, preprocessing = batch_trees.row_count(inputs), self.preprocessing
        affines = affines or [None] * count
        with suppress(Mismatch) if count > 1 else nullcontext():
            prepared = self._transformed(inputs, affines)
            outputs, layout = self._outputs(inputs, prepared, affines)
            if (
                preprocessing
                and any(map(layout.is_grid, batch_trees.tensors_of(outputs)))
                and preprocessing.leave_out_crops()
            ):
                whole = self._transformed(inputs, affines)
                if whole.input.shape != prepared.input.shape or not torch.equal(whole.input, prepared.input):
                    outputs, layout = self._outputs(inputs, whole, affines)
            return [(outputs, layout, count)]
        return [
            part for at in range(count) for part in self.run(batch_trees.rows(inputs, slice(at, at + 1)), [affines[at]])
        ]

    def _outputs(self, inputs: Any, prepared: Prepared, affines: list[Any]) -> tuple[Any, Layout]:
        own, spatial = prepared.input, self._spatial
        outputs, padded = self._called(own)
        is_image = isinstance(own, Tensor) and own.dim() in (4, 5)
        seen, unpadded = (tuple(each.shape[spatial]) if is_image else () for each in (padded, own))

        def finished(output: Tensor) -> Tensor:
            if not is_image and padded is not own and output.shape[spatial] == padded.shape[spatial]:
                output = output[(slice(None),) * spatial.start + tuple(map(slice, own.shape[spatial]))]
            return output.to(_CPU)

        def locate(at: int) -> GridMap | None:
            padding = GridMap.padding(seen, unpadded)
            if not self.preprocessing or self.preprocessing.is_idle:
                return padding
            place = self.preprocessing.locate(batch_trees.rows(inputs, at), prepared, at, affines[at], self.device)
            return padding.then(place) if place and place.shape == unpadded else None

        outputs = batch_trees.map_tensors(finished, batch_trees.with_texts(outputs))
        return outputs, Layout(seen, self.has_channels_last or _are_tokens(own), locate)

    def _called(self, inputs: Any) -> tuple[Any, Any]:
        """The outputs, and the padded inputs."""
        try:
            return self._call(padded := self._padded(inputs, self._multiple)), padded
        except (RuntimeError, ValueError) as error:
            is_augmented = self.job and self.job.augment is not None
            if not is_augmented and (not self.preprocessing or self.preprocessing.keeps_crops):
                raise
            error.add_note("The model gets a whole input, also if it was trained on patches.")
            for multiple in _MULTIPLES:
                with suppress(RuntimeError, ValueError):
                    return self._call(padded := self._padded(inputs, multiple)), padded
            raise

    def _call(self, inputs: Any) -> Any:
        if not self.dealer:
            return call(self.model, inputs)
        with self.dealer.running_the_model():
            return self.dealer.whole(call(self.model, self.dealer.dealt(inputs, channels_last=self.has_channels_last)))

    def _transformed(self, inputs: Any, affines: list[Any] | None = None) -> Prepared:
        if self.preprocessing and not self.preprocessing.is_idle:
            found = self.preprocessing(inputs, self.device, affines)
        else:
            found = Prepared(moved(inputs, self.device), None, [])
        is_double = isinstance(found.input, Tensor) and found.input.dtype == torch.float64  # As NumPy makes them.
        return found._replace(input=found.input.float()) if is_double and self.is_single else found

    def _padded(self, inputs: Any, multiple: int | None) -> Any:
        return padded(inputs, multiple, has_channels_last=self.has_channels_last) if multiple else inputs


def padded(inputs: Any, multiple: int, *, has_channels_last: bool) -> Any:
    if not isinstance(inputs, Tensor):
        return inputs
    sizes = inputs.shape[1:-1] if has_channels_last else inputs.shape[2:]
    ends = [each for size in reversed(sizes) for each in (0, -size % multiple)]
    return F.pad(inputs, [0, 0] * has_channels_last + ends) if any(ends) else inputs


def _are_tokens(inputs: Any) -> bool:
    """Their scores have the classes last."""
    return any(each.dtype in (torch.int64, torch.int32) for each in batch_trees.tensors_of(inputs)[:1])


def _has_one_row(outputs: Any) -> bool:
    return all(each.shape[:1] == (1,) for each in batch_trees.tensors_of(outputs))


def module_of(predictor: LoadedModel, purpose: str) -> nn.Module:
    if not isinstance(model := predictor.model, nn.Module) or isinstance(model, ExportedProgram):
        raise TypeError(f"{purpose} needs a torch module or a Keras model, and not a function or an exported file.")
    return model
