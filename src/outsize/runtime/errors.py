"""The base of errors whose message is a cause and then a fix."""


class ErrorWithFix(Exception):
    """An error that keeps its cause apart from its fix, so that a caller who has a better fix can give that."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause, fix)
        self.cause, self.fix = cause, fix

    def __str__(self) -> str:
        return f"{self.cause} {self.fix}".strip()
