"""A trial: a forward pass on some rows, recorded so that it can be compared with one on only the first of them.

Where the loss is a mean or a sum over samples, those first rows get the same gradient both times, but for one factor.
The second pass takes the first one's random numbers and batch statistics, so that nothing else differs.
"""

import functools
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.nn.modules.module import register_module_forward_hook

from outsize.parallel.all_gather import leaves_with_masks
from outsize.parallel.separability import batch_norms
from outsize.parallel.separability.counting import Counts, caller, is_a_divisor, nodes_from
from outsize.runtime import frameworks, private, trees
from outsize.runtime.frameworks import framework_of

# Applied to a total, these may act like a plain mean in one batch and not in the next.
_KINKS = frozenset("abs clamp clamp_max clamp_min clip maximum minimum max min relu".split())
# Across samples, these may pick the same ones from both passes by chance.
_EXTREMES = frozenset("amax amin max min".split())
_RANKINGS = frozenset("argsort kthvalue median quantile sort topk".split())
_MOST_TERMS, _LARGEST_FACTOR, _LARGEST_STATISTIC = 64, 1e8, 4096


class Gradient(TypedDict):
    """The loss's gradient at the result of an operation on weights.

    Attributes:
        is_penalty: That result follows from the weights alone.
        is_argument: It is passed to the loss function.
    """

    values: Tensor
    is_penalty: bool
    is_argument: bool


class Record(TypedDict):
    """What a trial has seen, as plain data and tensors.

    Attributes:
        shared: Random results and batch statistics in their order, each with a tag.
        arguments: The leaves of what the loss function was given, if that is known.
        gradients: Where the loss first meets the weights. `None` if the graph does not show that.
        buffers: Each one's size and sums, after the pass.
        kinks: How many functions such as `clamp` the loss applies to single numbers.
        selections: Among how many values each function such as `topk` has chosen.
        terms: The factors by which `balanced` has made the loss's terms alike in size.
        balanced: The `gradients` of that other loss, if it differs much.
        statistics: The sums of each small tensor without a gradient that the loss uses, other than as a divisor.
        sites: As `Counts` has them.
    """

    shared: list[tuple[str, list[Tensor]]]
    outputs: list[Tensor]
    arguments: list[Any] | None
    gradients: list[Gradient] | None
    buffers: list[list[float]]
    counts: dict[str, float]
    kinks: int
    selections: list[int]
    terms: dict[str, float]
    balanced: list[Gradient] | None
    statistics: dict[str, list[float]]
    sites: list[int]


def corner(whole: Tensor, part: Tensor) -> Tensor | None:
    """The entries of the first rows, along whichever dimensions those lie."""
    fits = whole.dim() == part.dim() and all(map(int.__ge__, whole.shape, part.shape))
    return whole[tuple(map(slice, part.shape))].to(part.device) if fits else None


class Trial(Counts):
    """A mode that records a forward pass. It changes nothing unless it `follows` an earlier record.

    Attributes:
        has_counted_rows: An embedding's table or gradient depends on which rows the whole batch looks up.
    """

    def __init__(self, models: Sequence[nn.Module], follows: Record | None = None) -> None:
        super().__init__()
        self._models = models
        self.restart(follows)

    def restart(self, follows: Record | None) -> None:
        self.clear()
        self.has_counted_rows = False
        self._factors = None if follows is None else follows["terms"]
        self._calls: Counter[str] = Counter()
        self._terms: dict[str, Tensor] = {}
        self._statistics: list[tuple[Any, str, list[float]]] = []
        self._modules: dict[int, nn.Module] = {id(each): each for each in self._models}
        self._given = None if follows is None else deque(follows["shared"])
        self._shared: list[tuple[str, list[Tensor]]] = []
        self._outputs: list[Tensor] = []
        self._arguments: list[Any] | None = None
        self._edges: dict[tuple[Any, int], tuple[bool, bool]] = {}
        self._weights: set[Any] = set()
        self._kinks: set[Any] = set()
        self._selections: list[tuple[Any, int]] = []

    @contextmanager
    def running(self) -> Iterator["Trial"]:
        with ExitStack() as stack:
            for model in self._models:
                stack.enter_context(model.register_forward_hook(lambda _, __, output: self._note_output(output)))
                stack.enter_context(frameworks.moments_by(model, self._unfused_moments))
            stack.enter_context(register_module_forward_hook(lambda module, *_: self._note_module(module)))
            yield stack.enter_context(self)

    def note_arguments(self, arguments: Any) -> Any:
        """Those of the loss function. Gives them back."""
        leaves = leaves_with_masks(arguments)
        self._arguments = [each.detach().clone() if _is_dense(each) else _plain(each) for each in leaves]
        for tensor in filter(_is_dense, leaves):
            self._mark(tensor, is_argument=True)
        return arguments

    def record(self, loss: Tensor, samples: int, stated_count: Any) -> Record:
        """The graph stays as it is."""
        with private.without_function_modes():
            reached: set[tuple[Any, int]] = set()
            region = nodes_from(loss, lambda *edge: edge in self._edges and not reached.add(edge))  # type: ignore[func-returns-value]
            meets_weights_unseen = any(isinstance(getattr(node, "variable", None), nn.Parameter) for node in region)
            edges = [edge for edge in self._edges if edge in reached]
            gradients = None if meets_weights_unseen else self._gradients(loss, edges)
            terms = {name: each for name, each in self._terms.items() if each.grad_fn in region}
            factors = self._factors if self._factors is not None else _balancing(loss, terms) if gradients else {}
            return Record(
                terms=factors,
                balanced=self._balanced_gradients(loss, edges, terms, factors) if gradients and factors else None,
                statistics={name: sums for node, name, sums in self._statistics if node in region},
                sites=sorted(self.sites()),
                shared=self._shared,
                outputs=self._outputs,
                arguments=self._arguments,
                gradients=gradients,
                buffers=[_sums(each) for each in _buffers(self._modules.values())],
                counts=self.values(samples, stated_count),
                kinks=len(self._kinks & region),
                selections=[size for node, size in self._selections if node is None or node in region],
            )

    def _balanced_gradients(
        self, loss: Tensor, edges: list[tuple[Any, int]], terms: dict[str, Tensor], factors: dict[str, float]
    ) -> list[Gradient] | None:
        with ExitStack() as hooks:
            for name in terms.keys() & factors.keys():
                hooks.enter_context(terms[name].register_hook(functools.partial(torch.mul, other=factors[name])))
            return self._gradients(loss, edges)

    def _gradients(self, loss: Tensor, edges: list[tuple[Any, int]]) -> list[Gradient] | None:
        with ExitStack() as hooks:
            for node in {node for node, _ in edges}:  # Nothing passes from one edge to another.
                hooks.enter_context(node.register_hook(lambda gradients, _: (None,) * len(gradients)))
            try:
                inputs = [GradientEdge(*edge) for edge in edges]
                found = torch.autograd.grad(loss, inputs, retain_graph=True, allow_unused=True) if edges else ()
            except RuntimeError:  # Reentrant checkpointing allows only a whole backward pass.
                return None
        return [
            Gradient(values=values.to_dense(), is_penalty=self._edges[edge][0], is_argument=self._edges[edge][1])
            for edge, values in zip(edges, found, strict=True)
            if values is not None
        ]

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if (norm := batch_norms.in_training(func, args, kwargs)) is not None:
            return self._mark(self._batch_norm(norm, lambda: func(*args, **kwargs)))
        if func in (F.embedding, F.embedding_bag):
            self.has_counted_rows |= kwargs.get("max_norm") is not None or bool(kwargs.get("scale_grad_by_freq"))
        name, states = getattr(func, "__name__", ""), _random_states()
        result = super().__torch_function__(func, types, args, kwargs)
        results = list(filter(_is_dense, trees.leaves(result)))
        if has_drawn := kwargs.get("generator") is not None or states != _random_states():
            self._share_draw(name, args, results)
        if args and _is_dense(args[0]) and args[0].is_floating_point() and results:
            self._note_selection(name, args, kwargs, results[0])
        if func is torch.autograd.grad:  # Gathered outputs would not be in the graph that it asks about.
            self._arguments = None
        if name == "__get__" or not any(each.grad_fn for each in results):
            return result
        given = trees.tensors((args, kwargs))
        self._note_call(func, name, given, results[0])
        weights = [each for each in given if self._is_weight(each)]
        for each in results:
            is_like_a_weight = bool(weights) and (len(weights) == len(given) or each.shape == weights[0].shape)
            if is_like_a_weight and (name == "to" or private.shares_storage(each, weights[0])):
                self._weights.add(each.grad_fn)
            elif weights or has_drawn:
                self._mark(each, is_penalty=is_like_a_weight)
            elif name in _KINKS and all(tensor.numel() == 1 for tensor in given):
                self._kinks.add(each.grad_fn)
        return result

    def _note_call(self, func: Any, name: str, given: list[Tensor], result: Tensor) -> None:
        """Whether it is a term of the loss, and what it takes that may be a statistic of the batch."""
        frame = caller()
        self._calls[place := f"{name} in {frame.f_code.co_qualname}:{frame.f_lineno}"] += 1
        place += f" #{self._calls[place]}"
        if (
            result.numel() == 1
            and result.requires_grad
            and any(each.numel() > 1 and each.requires_grad for each in given)
        ):
            self._terms[place] = result
        for at, each in enumerate(given):
            is_small = _is_dense(each) and each.is_floating_point() and each.numel() <= _LARGEST_STATISTIC
            if is_small and not each.requires_grad and not is_a_divisor(func, at):
                self._statistics.append((result.grad_fn, f"{place},{at},{list(each.shape)}", _sums(each)))

    def _note_module(self, module: nn.Module) -> None:
        self._modules.setdefault(id(module), module)

    def _note_selection(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor) -> None:
        if name in _RANKINGS and name not in ("median", "quantile") and args[0].dim():
            at = 2 if name in ("kthvalue", "topk") else 1
            self._selections.append((None, args[0].shape[args[at] if len(args) > at else kwargs.get("dim", -1)]))
        elif name in _RANKINGS or (name in _EXTREMES and result.grad_fn):
            among = args[0].numel() // max(1, result.numel())
            self._selections.append((result.grad_fn if name in _EXTREMES else None, among))

    def _is_weight(self, tensor: Tensor) -> bool:
        """A parameter, a view of one or a cast."""
        return tensor.requires_grad and (isinstance(tensor, nn.Parameter) or tensor.grad_fn in self._weights)

    def _mark(self, tensor: Tensor, *, is_penalty: bool = False, is_argument: bool = False) -> Tensor:
        # A view that is changed in place leaves the graph, and its base stays.
        for each in (private.base_of(tensor), tensor) if not is_argument else (tensor,):
            if each.grad_fn is not None and each.grad_fn not in self._weights:
                was_penalty, _ = self._edges.get(edge := (each.grad_fn, each.output_nr), (is_penalty, False))
                self._edges[edge] = was_penalty, is_argument
        return tensor

    def _note_output(self, output: Any) -> None:
        with private.without_function_modes():
            for tensor in filter(_is_dense, trees.leaves(output)):
                if tensor.dim() and tensor.is_floating_point():
                    self._outputs.append(tensor.detach().clone())
                    self._mark(tensor)

    # What the second pass takes from the first

    def _share(self, tag: str, own: Callable[[], list[Tensor]]) -> list[Tensor] | None:
        if self._given is None:
            self._shared.append((tag, [each.detach().clone() for each in own()]))
            return None
        if not any(each[0] == tag for each in self._given):
            return None
        while (taken := self._given.popleft())[0] != tag:  # A loop over the samples has run longer there.
            pass
        return taken[1]

    def _share_draw(self, name: str, args: Sequence[Any], results: list[Tensor]) -> None:
        if not all(each.is_floating_point() for each in results):  # Indices of rows that are not there would crash.
            name += str([each.shape[-1:] if isinstance(each, Tensor) else each for each in args if _is_range(each)])
        for own, given in zip(results, self._share(name, lambda: results) or (), strict=False):
            if (values := corner(given, own)) is not None:
                own.data.copy_(values)

    def _batch_norm(self, norm: batch_norms.Arguments, usual: Callable[[], Tensor]) -> Tensor:
        running = [each for each in (norm.running_mean, norm.running_var) if each is not None]
        result = usual() if self._given is None else None
        given = self._share("batch_norm", lambda: [*batch_norms.moments_of(norm), *running])
        if given is None:
            return usual() if result is None else result
        for own, values in zip(running, given[2:], strict=True):
            own.data.copy_(values)
        mean, variance = (each.to(norm.input.device, (*running, given[0])[0].dtype) for each in given[:2])
        return F.batch_norm(norm.input, mean, variance, norm.weight, norm.bias, False, 0.0, norm.eps)

    def _unfused_moments(self, usual: Callable[..., Any], inputs: Tensor, mask: Tensor | None) -> Any:
        own = functools.cache(lambda: list(usual(inputs, mask)))
        return [each.to(inputs.device) for each in self._share("moments", own) or own()]


def _balancing(loss: Tensor, terms: dict[str, Tensor]) -> dict[str, float]:
    """A term with a small weight would pass for rounding, and may grow. Empty if the terms are alike as they are."""
    if not 1 < len(terms) <= _MOST_TERMS:
        return {}
    slopes = torch.autograd.grad(loss, list(terms.values()), retain_graph=True, allow_unused=True)
    sizes = {
        name: abs(float(slope * terms[name].detach()))
        for name, slope in zip(terms, slopes, strict=True)
        if slope is not None
    }
    sizes = {name: size for name, size in sizes.items() if 0 < size < math.inf}
    factors = {name: min(max(sizes.values()) / size, _LARGEST_FACTOR) for name, size in sizes.items()}
    return factors if max(factors.values(), default=1) > 3 else {}


def _random_states() -> list[bytes]:
    gpus = [torch.cuda.default_generators[torch.cuda.current_device()]] if torch.cuda.is_initialized() else []
    with private.bare_kernels():
        return [each.get_state().numpy().tobytes() for each in (torch.default_generator, *gpus)]


def _is_range(argument: Any) -> bool:
    """Whether it could tell from how many an integer is drawn."""
    return isinstance(argument, int) or (isinstance(argument, Tensor) and argument.dim() == 1)


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and private.has_plain_storage(value)


def _plain(value: Any) -> Any:
    return value if value is None or isinstance(value, int | float | str) else NOT_PLAIN


NOT_PLAIN = "<an object>"


def _buffers(modules: Iterable[nn.Module]) -> list[Tensor]:
    """Of all that were called, a loss's too."""
    tensors = {id(each): each for module in modules for each in framework_of(module).buffers(module)}
    return list(filter(_is_dense, tensors.values()))


def _sums(tensor: Tensor) -> list[float]:
    sizes = tensor.detach().abs().double() if tensor.dtype != torch.bool else tensor.double()
    return [tensor.numel(), float(sizes.nansum()), float(sizes.square().nansum())]
