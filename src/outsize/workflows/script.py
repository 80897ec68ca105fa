"""Running an unedited script or module as `python` would."""

import runpy
import sys
from pathlib import Path
from types import TracebackType


def run_as_main(target: str, arguments: list[str], *, is_module: bool) -> int:
    """Returns the exit code, having printed what the interpreter would have."""
    sys.argv = [target, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = str(Path.cwd() if is_module else Path(target).resolve().parent)
    try:
        if is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(target, run_name="__main__")
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        own = _from_the_script_on(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(own), own)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _from_the_script_on(entry: TracebackType | None) -> TracebackType | None:
    while entry and entry.tb_frame.f_globals.get("__name__") in (__name__, runpy.__name__):
        entry = entry.tb_next
    return entry
