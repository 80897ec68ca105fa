"""What watches the process besides the dispatch mode. It is installed once, with the first budget."""

import functools

from outsize.memory.dispatch.engine import engine
from outsize.memory.dispatch.forking import ForkHandlers
from outsize.memory.dispatch.large_arrays import LargeArrays
from outsize.memory.dispatch.monitor import Monitor
from outsize.memory.dispatch.streaming import Streaming
from outsize.memory.threads import membership


class Watchers:
    """The monitor, and the hooks on forks, on saving and loading, and on NumPy's allocator."""

    def __init__(self) -> None:
        self.monitor = Monitor(engine())
        self.arrays = LargeArrays(engine(), self.monitor)
        engine().storages.on_lending_evicted = self.monitor.alert
        ForkHandlers(engine(), self.monitor)
        Streaming(engine())
        membership.hide_the_engines_threads()


@functools.cache
def watchers() -> Watchers:
    return Watchers()
