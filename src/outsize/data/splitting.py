"""`data.folds`: cross-validation in which no patient is on both sides."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch.utils.data import Subset

from outsize.data.errors import DataError, check_count
from outsize.data.formats.files import Files
from outsize.data.records import Records
from outsize.runtime.rng import seed_of


def folds(
    records: Records, count: int = 5, *, by: str | Callable[[str], Any] | None = None, seed: int = 0
) -> list[tuple[Subset[Any], Subset[Any]]]:
    """For each fold, the samples to train on and those to validate on. They follow from the files' names alone.

    ```python
    training, validation = outsize.data.folds(scans, 5, by=r"patient\\d+")[0]
    ```

    Args:
        records: Data with a file for each sample.
        count: The number of folds, which get about equally many samples.
        by: Tells the patient from a file's path below the data's folder: a function, or a regular expression whose
            match does, or its named group. By default each sample is a patient of its own.
        seed: Gives other folds.
    """
    if not isinstance(reader := getattr(records, "reader", None), Files):
        raise TypeError("`folds` takes what `data.open` gives for a folder or a list of files.")
    check_count("count", count, least=2)
    patients = defaultdict(list)
    for index in range(len(reader)):
        patients[_patient(reader.input_name(index), by)].append(index)
    if len(patients) < count:
        raise DataError(f"{len(patients)} patients cannot make {count} folds. Ask for fewer, or check `by`.")
    parts: list[list[int]] = [[] for _ in range(count)]
    for patient in sorted(patients, key=lambda each: (-len(patients[each]), seed_of(seed, each))):
        min(parts, key=len).extend(patients[patient])
    everything = set(range(len(reader)))
    return [(Subset(records, sorted(everything - set(part))), Subset(records, sorted(part))) for part in parts]  # type: ignore[arg-type]


def _patient(name: str, by: str | Callable[[str], Any] | None) -> str:
    if not isinstance(by, str):
        return name if by is None else str(by(name))
    if not (found := re.search(by, name)):
        raise DataError(f"`by` is {by!r:.80}, which finds no patient in {name!r:.120}.")
    if found.re.groupindex:
        return ",".join(found.groupdict("").values())
    if found.groups() not in ((), (found[0],)):
        raise DataError(
            f"`by` is {by!r:.80}, so the patient may be {found[0]!r:.80} or only {found[1]!r:.80}. "
            "Write the group as (?:...) for the first, or as (?P<patient>...) for the second."
        )
    return found[0]
