"""Two runs on the same images, before and after a change to the model. Needs no torch."""

from dataclasses import dataclass

import numpy as np

from sagm_robust.core.errors import InputError
from sagm_robust.evaluation.differences import incomparable
from sagm_robust.evaluation.statistics import mcnemar, paired_interval
from sagm_robust.evaluation.store import Record, Run


@dataclass(frozen=True)
class Comparison:
    before: Run
    after: Run

    def __post_init__(self) -> None:
        if found := incomparable(self.before.summary, self.after.summary):
            raise InputError(
                f"The runs differ in {', '.join(found)}: evaluate both with the same options."
            )

    @property
    def fixed(self) -> np.ndarray:
        """The rows that withstand the attacks only after the change."""
        return np.flatnonzero(self.after.rows["robust"] & ~self.before.rows["robust"])

    @property
    def broken(self) -> np.ndarray:
        """The rows that withstood the attacks only before it."""
        return np.flatnonzero(self.before.rows["robust"] & ~self.after.rows["robust"])

    def summary(self) -> Record:
        """The contents of compare.json."""
        before, after = self.before.summary, self.after.summary
        by_class = [
            {"class": old["class"], "images": old["images"]}
            | {
                f"{kind}_{side}": own[f"{kind}_accuracy"]
                for kind in ("clean", "robust")
                for side, own in (("before", old), ("after", new))
            }
            for old, new in zip(before["by_class"], after["by_class"], strict=True)
        ]
        return {
            "images": before["images"],
            "before": before["model"]["name"],
            "after": after["model"]["name"],
            "threat": before["threat"],
            "clean": self._change("correct"),
            "robust": self._change("robust"),
            "checks": self._doubts(),
            "by_class": by_class,
            "fixed": self.before.rows["name"][self.fixed].tolist(),
            "broken": self.before.rows["name"][self.broken].tolist(),
        }

    def _change(self, column: str) -> Record:
        old, new = self.before.rows[column], self.after.rows[column]
        gained, lost = int((new & ~old).sum()), int((old & ~new).sum())
        return {
            "before": float(old.mean()),
            "after": float(new.mean()),
            "change": (gained - lost) / len(old),
            "interval": paired_interval(gained, lost, len(old)),
            "gained": gained,
            "lost": lost,
            "p_value": mcnemar(gained, lost),
        }

    def _doubts(self) -> list[Record]:
        """Both runs' checks. A weak verdict on one side can fake a gain or a loss."""
        return [
            check | {"title": f"{side}: {check['title']}"}
            for side, run in (("Before", self.before), ("After", self.after))
            for check in run.summary["checks"]
        ]
