"""Following activations forwards and gradients backwards."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from outsize.runtime.frameworks import framework_of
from outsize.training.doctor.experiment import Experiment
from outsize.training.doctor.findings import Finding
from outsize.training.doctor.watching import watching
from outsize.training.layers import named_weights
from outsize.training.learner import Learner

_BATCHES, _MOST_CALLS = 4, 500
# A few units may be dead by chance. Where there are fewer than this many, so may all.
_FEWEST_UNITS, _DEAD_SHARE = 8, 0.9
_CUT_SHARE, _UNTRAINED_SHARE, _VANISHED = 0.25, 0.5, 1e-5


def dead_layer(experiment: Experiment, learner: Learner) -> str | None:
    """About the first ReLU whose units are nearly all silent."""
    alive: dict[tuple[int, str, int], Tensor] = {}

    def look(name: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        is_relu = name in ("relu", "relu6") and experiment.layers.is_in_model
        if is_relu and args and args[0].dim() > 1 and (call := next(calls)) < _MOST_CALLS:
            layer = experiment.layers.innermost
            axis = 1 if args[0].dim() > 3 and not framework_of(layer).channels_last else args[0].dim() - 1
            if args[0].numel():
                fired = args[0].amax([each for each in range(args[0].dim()) if each != axis]) > 0
                key = call, experiment.layers.name(layer), len(fired)
                alive[key] = fired | alive.get(key, fired)

    for batch in experiment.some(min(_BATCHES, experiment.steps)):
        calls = itertools.count()
        with torch.no_grad(), watching(experiment, look):
            learner.evaluate(batch)
    for (_, name, units), fired in alive.items():
        if units >= _FEWEST_UNITS and (dead := units - int(fired.sum())) >= _DEAD_SHARE * units:
            return f"{dead} of the {units} ReLU units in {name} are 0 for every sample"
    return None


def check_dead_units(experiment: Experiment, learner: Learner, when: str) -> list[Finding]:
    fix = (
        "Initialise the layer before it with the default weights and a bias of 0. If they die in training, lower the "
        "learning rate, or use LeakyReLU or GELU."
    )
    dead = dead_layer(experiment, learner)
    return [Finding("dead-units", f"{when}, {dead}, so no gradient passes them.", fix)] if dead else []


class Gradients:
    """The gradients of a model's weights, as the doctor sees them.

    Of the weights whose layers run, after two steps: a layer that starts at zero holds back those before it.
    """

    def __init__(self, experiment: Experiment) -> None:
        learner, _ = experiment.train(min(1.0, experiment.factor), steps=2)
        names = {id(weight): name for name, weight in named_weights(experiment.model).items()}
        self.weights: dict[str, Tensor] = {}

        def note(layer: nn.Module, inputs: Any, output: Any) -> None:
            self.weights |= {
                names[id(weight)]: weight for weight in framework_of(layer).own_parameters(layer) if id(weight) in names
            }

        with experiment.layers.watched(note):
            learner.differentiate(next(experiment.some(1)))
        self.sizes = {name: _largest(weight.grad) for name, weight in self.weights.items()}
        self._trained = set(map(id, learner.parameters))

    def check(self) -> list[Finding]:
        cut = [name for name, size in self.sizes.items() if size == 0]
        if cut and (self._share(cut) > _CUT_SHARE or cut[0] == next(iter(self.sizes))):
            return [
                Finding(
                    "no-gradient",
                    f"{len(cut)} of {len(self.sizes)} weights get no gradient although their layers run, from "
                    f"{cut[0]!r} to {cut[-1]!r}. They are {self._share(cut):.0%} of the model.",
                    "After the last of them, look for `.detach()`, `no_grad`, NumPy, `argmax`, `round` or weights that "
                    "are all 0. If they are meant to be frozen, set `requires_grad_(False)`.",
                )
            ]
        left_out = [name for name, weight in self.weights.items() if id(weight) not in self._trained]
        if self._share(left_out) > _UNTRAINED_SHARE:
            message = (
                f"The optimizer does not have {self._share(left_out):.0%} of the weights, such as {left_out[0]!r}."
            )
            fix = "Build it from the parameters that the `optimizer` function is given, or set `requires_grad_(False)`."
            return [Finding("no-gradient", message, fix)]
        return []

    def check_vanishing(self) -> list[Finding]:
        first, largest = next(iter(self.sizes), None), max(self.sizes.values(), default=0.0)
        if first is None or not self.sizes[first] < _VANISHED * largest:
            return []
        message = (
            f"The gradient fades from {largest:.1e} to {self.sizes[first]:.1e} at {first!r}, and the loss stays put."
        )
        fix = "Use ReLU in place of sigmoid and tanh, with He's initialisation, and add norms or skip connections."
        return [Finding("no-gradient", message, fix)]

    def _share(self, names: list[str]) -> float:
        return sum(self.weights[name].numel() for name in names) / max(1, sum(w.numel() for w in self.weights.values()))


def _largest(gradient: Tensor | None) -> float:
    values = gradient.coalesce().values() if gradient is not None and gradient.is_sparse else gradient
    return float(values.abs().max()) if values is not None and values.numel() else 0.0
