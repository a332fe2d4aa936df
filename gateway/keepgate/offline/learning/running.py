"""Running the model that gives the features, once for each row."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from tqdm import tqdm

from keepgate.core.errors import RequestError
from keepgate.offline.learning.lessons import Lessons
from keepgate.offline.records.used import Identity, input_checksum
from keepgate_calibrators.examples import Index
from keepgate_models import InputError, ModelOutput
from keepgate_models.loaded_model import LoadedModel

_BATCH = 64


@dataclass(slots=True)
class Run:
    lessons: Lessons
    model: LoadedModel
    seen: dict[int, Identity] = field(default_factory=dict)
    """The rows that have been run, now known by their inputs too."""
    refused: list[str] = field(default_factory=list)
    """Why each stored input was passed over that the model cannot take."""

    def batches(self, rows: Index, task: str) -> Iterator[tuple[list[int], ModelOutput]]:
        lessons = self.lessons
        with tqdm(total=len(rows), desc=task, unit=" rows", disable=None, leave=False) as progress:
            for start in range(0, len(rows), _BATCH):
                taken, prepared = [], []
                for row in (batch := rows[start : start + _BATCH].tolist()):
                    try:
                        prepared.append(self.model.prepare(value := lessons.input(row)))
                    except (InputError, RequestError) as error:
                        if lessons.fingerprint is None and lessons.file is not None:
                            raise lessons.file.error(row, str(error)) from error
                        self.refused.append(str(error))
                        continue
                    taken.append(row)
                    known = lessons.rows[row]
                    checksum = known.input or input_checksum(value)
                    self.seen[row] = Identity(known.id, known.episode, checksum)
                if taken:
                    yield taken, self.model.run(prepared)
                progress.update(len(batch))
