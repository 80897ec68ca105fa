"""What goes wrong in exporting."""

from outsize.runtime.errors import ErrorWithFix


class ExportError(ErrorWithFix, RuntimeError):
    """The model cannot be exported, or its export gives other results."""
