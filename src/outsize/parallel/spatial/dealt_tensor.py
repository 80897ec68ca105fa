"""A tensor of which each rank holds a part. To autograd and to the user's code it is the whole."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, UntypedStorage

from outsize.memory.ops.geometry import Geometry
from outsize.parallel.spatial.layout import Layout
from outsize.runtime import private


class Runner(Protocol):
    """What runs the operations on dealt tensors."""

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...

    def whole(self, tree: Any) -> Any: ...

    def lend(self, tensor: "DealtTensor") -> Tensor: ...


@dataclass(eq=False)
class DealtStorage:
    """One rank's rows of a storage.

    Attributes:
        local: Of the shape `[outer, own rows, inner]`.
        outline: A storage of the whole size and with no memory, on which the tiler's rules can take views.
        is_whole: A plain tensor or an array shares it. So `local` has all rows, on every rank.
    """

    layout: Layout
    local: Tensor
    runner: Runner
    outline: UntypedStorage = field(init=False)
    is_whole: bool = False

    def __post_init__(self) -> None:
        with private.bare_kernels():
            nbytes = self.layout.outer * self.layout.period * self.local.itemsize
            self.outline = private.missing_storage(nbytes, self.local.device)


class DealtTensor(Tensor):
    """A view of a `DealtStorage`. Every rank has to run the same operations on it."""

    dealt: DealtStorage

    @property
    def data(self) -> Tensor:
        return _DATA.__get__(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        """The target stays of its kind, since torch changes no tensor's class."""
        if isinstance(self, DealtTensor):
            value = value if isinstance(value, DealtTensor) else _as_dealt(value, self.dealt)
            self.dealt = value.dealt
        elif isinstance(value, DealtTensor):
            value = value.dealt.runner.lend(value)
        _DATA.__set__(self, value)

    @staticmethod
    def on(storage: DealtStorage, view: Geometry) -> "DealtTensor":
        tensor: DealtTensor = private.wrapper_tensor(DealtTensor, view, storage.outline)
        tensor.dealt = storage
        return tensor

    def outline(self) -> Tensor:
        with private.bare_kernels():
            return Geometry.of(self).on(self.dealt.outline)

    def plain(self) -> Tensor:
        """On its storage, if that is whole. Otherwise it is itself."""
        view = Geometry.of(self)
        return self.dealt.local.as_strided(view.shape, view.strides, view.offset) if self.dealt.is_whole else self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Having one also keeps torch's transformer layers from their fused path, which could not be dealt."""
        with private.without_subclass_functions():
            if (name := getattr(func, "__name__", None)) in _SHARE_MEMORY:
                args = [args[0].dealt.runner.lend(args[0]), *args[1:]]
            elif name in _READ_MEMORY:
                args = [args[0].dealt.runner.whole(args[0]), *args[1:]]
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        given = [*args, *(kwargs or {}).values()]
        given += [item for each in given if isinstance(each, list | tuple) for item in each]
        with private.without_function_modes():
            return next(each for each in given if isinstance(each, cls)).dealt.runner.run(func, args, kwargs or {})

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        """It may be printed by one rank alone, so it shows no values."""
        return f"DealtTensor(shape={list(self.shape)}, dtype={self.dtype}, ranks={self.dealt.layout.ranks})"


def _as_dealt(plain: Tensor, like: DealtStorage) -> DealtTensor:
    """On the same memory, which every rank has whole."""
    count = plain.untyped_storage().nbytes() // plain.itemsize
    local = plain.detach().as_strided((1, 1, count), (count, count, 1), 0)
    storage = DealtStorage(Layout(1, 1, count, like.layout.ranks), local, like.runner, is_whole=True)
    return DealtTensor.on(storage, Geometry.of(plain))


@contextmanager
def watching_data_assignments() -> Iterator[None]:
    """Torch tells only the target of `plain.data = dealt`, and would leave that with no memory."""
    with ExitStack() as undo:
        if "data" not in vars(Tensor):
            Tensor.data = DealtTensor.data  # type: ignore[assignment]
            undo.callback(delattr, Tensor, "data")
        yield


_DATA = vars(Tensor.__base__)["data"]
_SHARE_MEMORY, _READ_MEMORY = frozenset({"numpy", "__array__", "__dlpack__"}), frozenset({"tolist", "__deepcopy__"})
