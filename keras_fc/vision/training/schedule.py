"""How long a phase trains, at what rate, and when it validates."""

import dataclasses
import math
import time
from typing import Any

# Validations in a row that may fail to improve on the earlier ones.
PATIENCE = 3

# A row an epoch. Epoch 0, if it is there, is the model that training started from.
Log = list[dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The defaults are Li and Maki's: a constant rate, and five models at even intervals.

    Attributes:
        epochs: The most epochs.
        validations: How many evenly spaced epochs are validated.
        decays: Whether the rate warms up, and then follows a cosine to the epochs' or time's end.
        stops_early: Whether to stop once training does not pay.
        deadline: When to stop, as `time.monotonic()`.
    """

    epochs: int
    validations: int = 5
    decays: bool = False
    stops_early: bool = False
    deadline: float = math.inf

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def validates(self, epoch: int) -> bool:
        return (
            epoch * self.validations // self.epochs > (epoch - 1) * self.validations // self.epochs
        )

    def progress(self, log: Log) -> float:
        """Returns the share that is done, of the epochs or of the time, whichever is larger."""
        trained = sum(row.get("seconds", 0) for row in log)
        of_time = trained / (trained + left) if (left := self.seconds_left()) > 0 else 1
        return max(last_epoch(log) / self.epochs, of_time)

    def rate_factor(self, log: Log) -> float:
        """Returns the share of the learning rate that the next epoch takes."""
        if not self.decays:
            return 1.0
        warmup = 0.5 if last_epoch(log) == 0 else 1.0
        return warmup * (1 + math.cos(math.pi * self.progress(log))) / 2

    def reason_to_stop(self, log: Log) -> str | None:
        if last_epoch(log) >= self.epochs:
            return "the last epoch"
        if self.seconds_left() <= 0:
            return "out of time"
        rows = [row for row in log if "val_accuracy" in row and row["epoch"] > 0]
        if not self.stops_early or len(rows) < PATIENCE:
            return None
        earlier, recent = rows[:-PATIENCE], rows[-PATIENCE:]
        # Accuracy often dips below the start's and then passes it, but not after half the way.
        if best(log)["epoch"] == 0 and self.progress(log) >= 0.5:
            return "no better than the start"
        gains_accuracy = best(rows) in recent
        gains_loss = min(rows, key=lambda row: row["val_loss"]) in recent
        return "no longer improving" if earlier and not (gains_accuracy or gains_loss) else None


def last_epoch(log: Log) -> int:
    return log[-1]["epoch"] if log else 0


def best(log: Log) -> dict[str, Any]:
    """Returns the most accurate epoch, ties going to the lower loss; or the last, unvalidated."""
    validated = [row for row in log if "val_accuracy" in row]
    return max(validated, key=lambda row: (row["val_accuracy"], -row["val_loss"]), default=log[-1])
