"""What goes wrong among processes."""


class RankError(RuntimeError):
    """Another process of the run has died, hangs or has failed. Where that can be told, the message names its rank."""
