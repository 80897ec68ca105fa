"""What goes wrong in exporting."""


class ExportError(RuntimeError):
    """The model cannot be exported, or its export gives other results."""
