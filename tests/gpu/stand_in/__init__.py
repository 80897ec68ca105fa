"""A device that behaves as a GPU does wherever the engine could go wrong, and computes with the CPU's kernels.

- `allocator`: torch's caching allocator, with its pages, its fragmentation and its cap. Freed memory is overwritten.
- `clock`: streams and events, which tell a race from an order, and the time that all would take on a modelled card.
- `libraries`: Philox, fused attention and cuDNN, as torch's sources show them.
- `device`: the kernels. One is native code, asks for writable data only where it writes, and fails on memory that
  is neither the device's nor pinned.

Installing it changes the process for good, so it needs a process of its own.
"""

from stand_in import libraries
from stand_in.allocator import allocator
from stand_in.clock import Hazard, clock
from stand_in.device import as_cpu, install, state

__all__ = ["Hazard", "allocator", "as_cpu", "clock", "install", "libraries", "state"]
