"""What goes wrong among processes."""


class RankError(RuntimeError):
    """Another process of the run has died, hangs or has failed. Where that can be told, the message names its rank.

    Attributes:
        what: What has happened. With a `rank`, the sentence without its subject.
    """

    def __init__(self, what: str, rank: int | None = None) -> None:
        super().__init__(what, rank)
        self.what, self.rank = what, rank

    def __str__(self) -> str:
        return self.what if self.rank is None else f"Rank {self.rank} {self.what}"
