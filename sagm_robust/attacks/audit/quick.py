"""Finds the shortcuts that give a model's own answers, by counted queries."""

from dataclasses import dataclass

from torch import Tensor, nn

from sagm_robust.core.oracle import LpOracle
from sagm_robust.core.scorer import differ
from sagm_robust.core.shortcut import Shortcut, may_gain, shortcuts


@dataclass(frozen=True)
class Checked:
    """The `fine` shortcut is in float32, and the `coarse` one may be in bfloat16."""

    fine: Shortcut | None = None
    coarse: Shortcut | None = None


def checked_shortcuts(oracle: LpOracle, rows: Tensor) -> Checked:
    """The shortcuts that answer the clean images of `rows` as the model of `oracle` does."""
    model, rows = oracle.scorer.model, oracle.active(among=rows)
    if not (len(rows) and oracle.takes_shortcuts and isinstance(model, nn.Module)):
        return Checked()
    if not may_gain(model):
        return Checked()

    def agrees(shortcut: Shortcut) -> bool:
        try:
            logits = oracle.query_again(rows, shortcut)
        except Exception:  # users' code may raise anything at a layout or a type
            return False
        return not differ(oracle.clean_logits[rows], logits, shortcut.tolerance)

    for fine in filter(agrees, shortcuts(model, lambda: oracle.query_again(rows))):
        coarse = fine.coarser() if oracle.threat.outlasts_bfloat16(oracle.clean.shape[1:]) else None
        kept = fine if fine.swaps else None
        return Checked(kept, coarse if coarse and agrees(coarse) else kept)
    return Checked()
