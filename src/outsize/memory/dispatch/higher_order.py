"""Higher-order operators, such as `torch.cond`. Their kernels would go past the engine, so they run eagerly."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from outsize.runtime import private

# These are plain Python over ordinary operations, and do not mind a mode.
_RUN_UNDER_THE_MODE = {"flex_attention", "flex_attention_backward"}


def run_higher_order(
    mode: AbstractContextManager[Any], func: private.HigherOrderOperator, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """`torch.cond` and its kin refuse to run under a mode, so the mode begins again inside their branches."""
    if func.name() in _RUN_UNDER_THE_MODE:
        with mode:
            return private.run_eager_kernel(func, args, kwargs)

    def under_the_mode(branch: Callable[..., Any]) -> Callable[..., Any]:
        def run(*operands: Any) -> Any:
            with mode:
                return branch(*operands)

        return run

    return func(*(under_the_mode(each) if private.is_subgraph(each) else each for each in args), **kwargs)
