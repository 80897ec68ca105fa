"""What `doctor` gives."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass

from outsize.runtime.notebooks import ShownAsPrinted

# A cause comes before what it can bring about.
CODES = (
    *("label-range", "non-finite", "shape-broadcast", "double-softmax", "input-scale", "dead-units", "no-gradient"),
    *("learning-rate", "train-eval-gap", "overfitting", "underfitting", "slow-input", "python-loop-rnn"),
)


@dataclass(frozen=True)
class Finding:
    """One fault that `doctor` has found.

    Attributes:
        code: Its kind, such as `"learning-rate"`.
        message: What was seen.
        fix: What to do about it.
        learning_rate: For `"learning-rate"`, the lowest that did nearly as well as the best.
    """

    code: str
    message: str
    fix: str
    learning_rate: float | None = None

    def __str__(self) -> str:
        lines = [
            textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="  ")
            for text in (self.message, f"Fix: {self.fix}")
        ]
        return "\n".join([self.code, *lines])


class Findings(ShownAsPrinted, list[Finding]):
    """The result of `doctor`: a list of findings, with a cause before its effects. It prints as a report.

    Attributes:
        notes: What was not tried and why, and what is worth knowing but is no fault.
    """

    def __init__(self, findings: Iterable[Finding] = (), notes: Iterable[str] = ()) -> None:
        super().__init__(sorted(findings, key=lambda finding: CODES.index(finding.code)))
        self.notes = list(notes)

    def __str__(self) -> str:
        notes = [textwrap.fill(f"Note: {note}", 100) for note in self.notes]
        return "\n\n".join([*(map(str, self) if self else ["Nothing wrong was found."]), *notes])
