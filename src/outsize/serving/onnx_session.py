"""A session of ONNX Runtime. Its memory cannot be spilled, so in a budget it gets a share that it is held to."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from outsize.data.errors import import_extra
from outsize.memory import room
from outsize.memory.errors import BudgetError
from outsize.memory.sizes import MIB, format_size
from outsize.weights.errors import WeightsError

# The rest is for the batches, the results and what the runtime takes past its arena.
_SHARE_OF_THE_ROOM = 0.6
# Its errors have no fields.
_ARENA_IS_FULL = "is smaller than requested bytes"


class OnnxSession:
    """It is opened again when it runs under a limit that is much different.

    Attributes:
        opened: The `InferenceSession`.
    """

    def __init__(self, source: Path | bytes, device: torch.device | None, *, as_written: bool) -> None:
        self._runtime = import_extra("onnxruntime", "onnx")
        self._source, self._device, self._as_written = source, device, as_written
        self._limit_bytes = self._share_bytes = self._most_rows = 0
        self._run_options: Any = None
        self._open()

    def run(self, arrays: dict[str, NDArray[Any]]) -> list[Any]:
        """A batch that does not fit in the share runs in parts."""
        limit = room.enclosing_limit()
        if limit and not 0.9 * self._limit_bytes <= limit <= 1.5 * self._limit_bytes:
            self._open()
        rows = max((len(each) for each in arrays.values() if each.ndim), default=1)
        if rows > self._most_rows and self._has_rows(arrays, rows):
            spans = [slice(start, start + self._most_rows) for start in range(0, rows, self._most_rows)]
            parts = [self.run({name: each[span] for name, each in arrays.items()}) for span in spans]
            return [np.concatenate(column) for column in zip(*parts, strict=True)]
        room.make_room(self._share_bytes)
        try:
            return self.opened.run(None, arrays, self._run_options)
        except Exception as error:  # It has many kinds of its own.
            if _ARENA_IS_FULL not in str(error):
                raise ValueError(f"ONNX Runtime refuses the input: {' '.join(str(error).split()):.400}") from None
            if rows == 1 or not self._has_rows(arrays, rows):
                raise self._refusal(", or predict with the model in torch, where it is tiled") from None
        self._most_rows = rows // 2
        return self.run(arrays)

    def _has_rows(self, arrays: dict[str, NDArray[Any]], rows: int) -> bool:
        """Whether the first size of each input and output is the batch's, and may vary."""
        firsts = {(each.shape or [0])[0] for each in [*self.opened.get_inputs(), *self.opened.get_outputs()]}
        return len(firsts) == 1 and isinstance(firsts.pop(), str) and all(len(each) == rows for each in arrays.values())

    def _open(self) -> None:
        runtime, device = self._runtime, self._device
        weights = self._source.stat().st_size if isinstance(self._source, Path) else len(self._source)
        room.require_room(2 * weights, "Opening the ONNX model", "")
        self._limit_bytes, self._share_bytes, self._most_rows = room.enclosing_limit() or 0, 0, 2**62
        options, self._run_options = runtime.SessionOptions(), runtime.RunOptions()
        options.log_severity_level = self._run_options.log_severity_level = 4
        options.enable_cpu_mem_arena, providers = bool(self._limit_bytes), list[Any](["CPUExecutionProvider"])
        if self._as_written:
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if device and device.type == "cuda":
            if "CUDAExecutionProvider" not in runtime.get_available_providers():
                raise ValueError("This ONNX Runtime has no CUDA. Install onnxruntime-gpu, or use the CPU.")
            share = {"gpu_mem_limit": nbytes} if (nbytes := room.gpu_share(device, _SHARE_OF_THE_ROOM)) else {}
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0} | share))
        if self._limit_bytes:
            room.make_room(2 * weights)
            self._hold_to(weights + max(MIB, int((room.room_bytes() - weights) * _SHARE_OF_THE_ROOM)), options)
            self._share_bytes -= weights
        try:
            self.opened: Any = runtime.InferenceSession(self._source, options, providers)
        except Exception as error:
            name, cause = self._source if isinstance(self._source, Path) else "The model", str(error).rstrip(". \n")
            raise WeightsError(f"{name} cannot be run by ONNX Runtime: {cause:.300}. Export it again.") from None

    def _hold_to(self, nbytes: int, options: Any) -> None:
        """A process has one such arena for new sessions. Those that are open keep theirs."""
        runtime, self._share_bytes = self._runtime, nbytes
        place = runtime.OrtMemoryInfo(
            "Cpu", runtime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, runtime.OrtMemType.DEFAULT
        )
        runtime.create_and_register_allocator(
            place, runtime.OrtArenaCfg({"max_mem": nbytes, "arena_extend_strategy": 1})
        )
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        options.enable_mem_pattern = False  # It would ask for the whole peak in one more piece.
        self._run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")

    def _refusal(self, advice: str) -> BudgetError:
        cause = (
            f"One sample needs more than ONNX Runtime's share of the limit, which is {format_size(self._share_bytes)}."
        )
        return BudgetError(cause, self._limit_bytes + 4 * self._share_bytes, "limit", advice)
