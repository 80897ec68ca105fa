"""Process groups, collectives in flight and DDP's reducer."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C


def works_in(results: Any) -> list[Any]:
    """The handles among the results of a collective's operator. One that ran on the caller's stream has none."""
    boxes = [
        each for each in (results if isinstance(results, tuple) else [results]) if isinstance(each, _C.ScriptObject)
    ]
    return [work for each in boxes if (work := torch.distributed.Work.unbox(each)) is not None]


def after_waiting_for_work(note: Callable[[Any], None]) -> None:
    kind: Any = torch.distributed.Work
    usual = kind.wait

    def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
        result = usual(work, *args, **kwargs)
        note(work)
        return result

    kind.wait = wait


def wrap_callbacks_of_futures(wrap: Callable[[Any, Callable[[Any], Any]], Callable[[Any], Any]]) -> None:
    """Have a future call `wrap(future, callback)` in place of each callback that it is given."""

    def wrapping(usual: Callable[..., Any]) -> Callable[..., Any]:
        return lambda future, callback: usual(future, wrap(future, callback))

    _C.Future.then, _C.Future.add_done_callback = wrapping(_C.Future.then), wrapping(_C.Future.add_done_callback)


def wait_tensor(tensor: Tensor) -> None:
    torch.ops._c10d_functional.wait_tensor(tensor)


def new_process_group(store: Any, rank: int, size: int) -> Any:
    """One that torch's engines can use, though there is no default group."""
    return torch.distributed.ProcessGroup(store, rank, size)


_group_numbers = itertools.count()


def add_backend(group: Any, device_type: str, kind: str, backend: Any) -> None:
    backend_type = getattr(torch.distributed.ProcessGroup.BackendType, kind)
    is_first = not group._device_types
    name = f"outsize-{next(_group_numbers)}" if is_first else group.group_name
    group._register_backend(torch.device(device_type), backend_type, backend)
    group._set_default_backend(backend_type)
    group._set_group_name(name)  # Its backends keep it.
    if is_first:
        _C._distributed_c10d._register_process_group(name, group)


def forget_process_group(group: Any) -> None:
    _C._distributed_c10d._unregister_process_group(group.group_name)


def mesh_of(group: Any, device_type: str) -> Any:
    """`DeviceMesh.from_group` would ask the default group for its ranks."""
    rank = group.rank()
    mesh: Any = torch.distributed.DeviceMesh(device_type, list(range(group.size())), _init_backend=False, _rank=rank)
    mesh._dim_group_names = [group.group_name]
    mesh.get_rank = mesh.get_local_rank = lambda *_, **__: rank
    return mesh


def ddp_reducer(leaves: list[Tensor], bucket_bytes: int, send: Callable[[Tensor], None]) -> Any:
    """The reducer of `DistributedDataParallel`. It hands each full bucket to `send`, and its views are the sums."""

    def hook(_: None, bucket: Any) -> Any:
        send(bucket.buffer())
        (done := torch.futures.Future[Tensor]()).set_result(bucket.buffer())
        return done

    # One with no backend. A reducer that is the last to hold gloo's joins its threads while it has the GIL, and hangs.
    group = torch.distributed.ProcessGroup(torch.distributed.HashStore(), 0, 1)
    buckets, limits = torch.distributed._compute_bucket_assignment_by_size(leaves, [bucket_bytes])
    reducer = torch.distributed.Reducer(leaves, buckets, limits, group, gradient_as_bucket_view=True)
    torch.distributed._register_comm_hook(reducer, None, hook)
    return reducer


def restart_reducer(reducer: Any) -> None:
    reducer._reset_state()
    reducer.prepare_for_backward([])


def mark_ready(reducer: Any, number: int) -> None:
    reducer._autograd_hook(number)
