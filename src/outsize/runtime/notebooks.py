"""How results look in IPython and Jupyter."""

from typing import Any


class ShownAsPrinted:
    """A cell's last value is shown by its `repr`, which for a result is a wall of fields."""

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        return {"text/plain": str(self)}
