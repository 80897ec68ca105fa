"""A tensor of which each rank holds a part. To autograd and to the user's code it is the whole."""

from collections.abc import Sequence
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


@dataclass(eq=False)
class DealtStorage:
    """One rank's rows of a storage.

    Attributes:
        local: Of the shape `[outer, own rows, inner]`.
        outline: A storage of the whole size and with no memory, on which the tiler's rules can take views.
    """

    layout: Layout
    local: Tensor
    runner: Runner
    outline: UntypedStorage = field(init=False)

    def __post_init__(self) -> None:
        with private.bare_kernels():
            nbytes = self.layout.outer * self.layout.period * self.local.itemsize
            self.outline = private.missing_storage(nbytes, self.local.device)


class DealtTensor(Tensor):
    """A view of a `DealtStorage`. Every rank has to run the same operations on it."""

    dealt: DealtStorage

    @staticmethod
    def on(storage: DealtStorage, view: Geometry) -> "DealtTensor":
        tensor: DealtTensor = private.wrapper_tensor(DealtTensor, view, storage.outline)
        tensor.dealt = storage
        return tensor

    def outline(self) -> Tensor:
        with private.bare_kernels():
            return Geometry.of(self).on(self.dealt.outline)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Having one also keeps torch's transformer layers from their fused path, which could not be dealt."""
        with private.without_subclass_functions():
            if getattr(func, "__name__", None) in _NEED_MEMORY:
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


_NEED_MEMORY = frozenset({"numpy", "tolist", "__array__", "__deepcopy__", "__dlpack__"})
