"""Starting a process of outsize's own sooner."""

import gc
import sys


def import_torch_for_good() -> None:
    """Hide torch's modules from the garbage collector, whose walks through them take two fifths of a start and an exit.

    Whatever else exists by then is hidden too, so this is not for a user's process.
    """
    if "torch._dynamo" in sys.modules or not gc.isenabled():
        return
    gc.disable()
    try:
        from outsize.runtime import private

        private.load_lazy_modules()
        gc.freeze()
    finally:
        gc.enable()
