"""What tuning tried and chose, and how that is put in words."""

from __future__ import annotations

from dataclasses import dataclass

from keras_vit._utils.text import as_table
from keras_vit.export.agreement import Agreement


@dataclass(frozen=True)
class Candidate:
    """One export that tuning tried.

    Attributes:
        precision: `"float32"`, `"bfloat16"`, `"int8"` or `"int8+bfloat16"`.
        merging: The tokens that each block merges; empty for none.
        images_per_second: On this machine, at batch 8.
        agreement: Its scoring stops once too many answers have changed, or it proves too slow.
        qualifies: Whether it was run on every photo, and agreed often enough.
    """

    precision: str
    merging: tuple[int, ...]
    images_per_second: float
    agreement: Agreement
    qualifies: bool


@dataclass(frozen=True)
class Tuning:
    """What tuning tried and chose. It prints as a table and a verdict.

    Attributes:
        target: The agreement that was asked for.
        calibration_photos: How many photos were set aside for calibration, and so not compared.
        allowed: The most changed answers with which the compared photos still show that agreement.
        candidates: In the order they were tried; the first is the exact model.
        chosen: The fastest that qualifies.
    """

    target: float
    calibration_photos: int
    allowed: int
    candidates: tuple[Candidate, ...]
    chosen: Candidate

    def __str__(self) -> str:
        exact, best = self.candidates[0], self.chosen
        slower = [each for each in self.candidates if each.images_per_second <= best.images_per_second]
        rows = [("Precision", "Tokens merged", "Images/s", "Speed", "Changed", "Verdict")] + [
            (
                each.precision,
                _counts(each.merging) or "none",
                f"{each.images_per_second:.1f}",
                f"{each.images_per_second / exact.images_per_second:.2f}x",
                f"{each.agreement.changed} of {each.agreement.photos}",
                "chosen" if each is best else "slower" if each in slower else "differs too much",
            )
            for each in sorted(self.candidates, key=lambda each: each.images_per_second)
        ]
        speed = best.images_per_second / exact.images_per_second
        if len(self.candidates) == 1:
            verdict = (
                "This model can be neither quantised nor merged here, so the export is the exact model. "
                "Convolutions are quantised only in an .xml (OpenVINO) file."
            )
        elif best is exact:
            verdict = (
                f"Nothing faster qualifies at {100 * self.target:g}% agreement, so the export is the "
                "exact model."
            )
        else:
            verdict = (
                f"Chose {name_of(best.precision, best.merging)}, which is {speed:.1f} times as fast as the "
                "exact export on this machine."
            )
        rule = (
            f"To show {100 * self.target:g}% agreement on new photos, {self.allowed} of these "
            f"{exact.agreement.photos:,} answers may change. More photos allow a larger share."
        )
        return "\n".join([as_table(rows), rule, verdict])


def name_of(precision: str, merging: tuple[int, ...]) -> str:
    return precision + (f" with {_counts(merging)} tokens merged" if merging else "")


def _counts(merging: tuple[int, ...]) -> str:
    return "+".join(str(count) for count in merging if count)
