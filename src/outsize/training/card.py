"""A run's card: what is needed besides the weights to use its model."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from outsize.data.wrappers import classes_of, records_of
from outsize.runtime.durable import whole_file
from outsize.training.evaluation_data import unaugmented
from outsize.training.job import Job
from outsize.weights.errors import WeightsError

FORMAT_VERSION, FILE, _LARGEST = 2, "run.json", 2**26


@dataclass(frozen=True)
class Card:
    """The content of a run's `run.json`.

    Attributes:
        job_file: Where the job was made.
        opening: The options of `data.open` that shape an input.
        has_transform: The job has code of its own that prepares an input.
        table: The `delimiter`, `decimal` and `header` of the CSV file that it was trained on.
        has_pack_transform: Its data is a pack that was made with a transform, which is not stored.
    """

    job_file: str | None = None
    classes: list[str] | None = None
    opening: dict[str, Any] = field(default_factory=dict)
    has_transform: bool = False
    table: dict[str, Any] = field(default_factory=dict)
    has_pack_transform: bool = False

    @staticmethod
    def of(job: Job) -> "Card":
        if job.data is None:
            return Card(job.file)
        settings = unaugmented(job)
        is_idle = getattr(settings.batch_transform, "is_idle_in_evaluation", settings.batch_transform is None)
        records = records_of(settings.samples.source)
        has_transform = settings.transform is not None or settings.collate_fn is not None or not is_idle
        opening = dict(records.opening) if records else {}
        opening |= {"pad": padding.multiple} if (padding := settings.samples.padding) else {}
        opening |= {"channels_last": True} if padding and padding.channels_last else {}
        trained_on = job.loading[0].samples.source
        style = own.style if (own := records_of(trained_on)) else None
        was_transformed = bool(own and getattr(own.reader, "has_transform", False))
        table = style._asdict() if style else {}
        return Card(job.file, classes_of(trained_on), opening, has_transform, table, was_transformed)

    def write(self, run_dir: Path) -> None:
        with whole_file(run_dir / FILE) as file:
            file.write(json.dumps({"outsize.run": FORMAT_VERSION, **asdict(self)}, indent=1, default=float).encode())

    @staticmethod
    def read(run_dir: Path) -> "Card":
        """An empty one for a run that has none."""
        try:
            with (path := run_dir / FILE).open("rb") as file:
                content = json.loads(file.read(_LARGEST))
            if (version := content.pop("outsize.run")) in (1, FORMAT_VERSION):
                return Card(**content)
        except (FileNotFoundError, NotADirectoryError):
            return Card()
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise WeightsError(f"{path} is damaged. Delete it, and give the `job`.") from None
        raise WeightsError(f"{path} is of version {version!r:.20}. Upgrade outsize to read it.")
