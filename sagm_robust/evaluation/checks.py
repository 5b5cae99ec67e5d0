"""Reasons to doubt a verdict."""

from collections.abc import Iterator

import numpy as np

from sagm_robust.core.access import Access
from sagm_robust.core.attack import Strength
from sagm_robust.evaluation.batch import DEFAULT_ATTACKS, SWEEP, spares
from sagm_robust.evaluation.manifest import Check, Manifest
from sagm_robust.evaluation.plan import Plan
from sagm_robust.evaluation.symptoms import symptom_checks
from sagm_robust.evaluation.tables import Rows

# A tenth of an 8-bit level at every pixel, or one level at a single pixel.
_NEGLIGIBLE = {"linf": 0.1 / 255, "l2": 1 / 255, "l1": 1 / 255}
_CUT_SHORT = {
    Strength.WEAK: Strength.WEAK,
    Strength.ITERATIVE: Strength.WEAK,
    Strength.SHORT_ADAPTIVE: Strength.SHORT_ADAPTIVE,
    Strength.ADAPTIVE: Strength.SHORT_ADAPTIVE,
}


def checks(manifest: Manifest, plan: Plan, rows: Rows) -> list[Check]:
    """The checks that fire on the `rows` of `plan` and its `manifest`, doubts before notes."""
    attempts, gradients = rows.attempts, manifest.model.access == Access.GRADIENTS
    held = [rows.robust(index) & (not t.empty) for index, t in enumerate(manifest.threats)]
    survivors = np.stack(held)[attempts.threat, attempts.row]
    standing = survivors & (attempts.method != SWEEP)  # no stronger attack could beat a sweep
    proved = np.stack([rows.under(index).proved for index in range(len(held))])
    undecided = standing & ~proved[attempts.threat, attempts.row]  # nor a proof
    # An attack that spent its budget on an image that held might have broken it with more.
    starved = set(attempts.method[attempts.exhausted & undecided])
    strength = max(
        _CUT_SHORT[attack.strength] if name in starved and attack.queries else attack.strength
        for name, attack in plan.attacks.items()
    )
    found = list(manifest.probe.checks)
    audited = strength > Strength.ITERATIVE or not plan.searched
    for check in symptom_checks(manifest.probe, attempts, undecided, audited=audited):
        if check.key == "batch_dependent":
            found.append(check.model_copy(update={"weakens": bool(survivors.any())}))
        elif plan.searched or check.key in ("nan_answers", "random_answers"):
            found.append(check)
    if gradients:
        found += _overtaken(plan, rows, bool(undecided.any()))
    if standing.any():  # nothing can be lower than zero
        found += _weak_choices(manifest, strength if undecided.any() else None)
    if skipped := len(np.unique(rows.proofs.row[rows.proofs.skipped > 0])):
        text = "Interval bounds proved them first, so each counts as one query of each attack."
        title = "The attacks skipped proved images"
        found.append(Check(key="skipped", title=title, text=text, weakens=False, images=skipped))
    if count := int(np.any([spared(plan, rows, index) for index in range(len(held))], 0).sum()):
        text = (
            "The audit, which has queries of its own, left them far from breaking. Each counts as "
            "a failure of SAGM at its whole budget. --attack sagm tries them all."
        )
        title = "SAGM skipped images that the audit could not break"
        found.append(Check(key="spared", title=title, text=text, weakens=False, images=count))
    return sorted(found, key=lambda check: not check.weakens)


def spared(plan: Plan, rows: Rows, threat: int) -> np.ndarray:
    """Which images of `rows` the SAGM of `plan` skipped under one `threat`, after the audit."""
    own = plan.threats[threat]
    if not (spares(plan.attacks, own) and own.radius):
        return np.zeros_like(rows.images.correct)
    untried = rows.attempts.of(threat, DEFAULT_ATTACKS[1]).queries == 1
    return untried & rows.robust(threat) & ~rows.under(threat).proved


def _overtaken(plan: Plan, rows: Rows, survivors: bool) -> Iterator[Check]:
    """Images that only the black-box attacks broke."""
    white = [name for name, attack in plan.attacks.items() if attack.uses == Access.GRADIENTS]
    black = [name for name in plan.attacks if name not in white]
    wins, correct = rows.attempts[rows.attempts.success], rows.images.correct
    only_black = np.zeros((len(plan.threats), len(correct)), bool)
    for names, value in (black, True), (white, False):
        own = wins[np.isin(wins.method, names)]
        only_black[own.threat, own.row] = value
    if white and (count := int((only_black.any(0) & correct & ~rows.robust()).sum())):
        yield Check(
            key="black_box_ahead",
            title="A black-box attack broke more",
            text=f"{' or '.join(black)} broke images that {' and '.join(white)} had left, using "
            "scores alone. The verdict counts them. If they are many, the gradients mislead, and "
            "the audit at a higher --effort may break more.",
            weakens=survivors and bool(count > 0.05 * correct.sum()),
            images=count,
        )


def _weak_choices(manifest: Manifest, strength: Strength | None) -> Iterator[Check]:
    """`strength` is None if proofs left nothing for a stronger attack to break."""
    threats = [threat for threat in manifest.threats if not threat.exhaustive]
    if all(t.empty or t.eps < _NEGLIGIBLE.get(t.norm or "", 0) for t in threats):
        text = "It allows less than 8-bit rounding does, which few models notice. Raise --eps."
        yield Check(key="tiny_radius", title="The radius is next to 0", text=text, weakens=True)
    if threats[0].target is not None and strength is not None:
        text = "Attacks aimed at one class. Without --target, any wrong answer will do: far easier."
        yield Check(key="targeted", title="Targeted attacks only", text=text, weakens=True)
    if strength == Strength.SHORT_ADAPTIVE:
        text = "A low --queries or --effort stopped it early. Drop them for a full verdict."
        yield Check(key="short_audit", title="The audit was cut short", text=text, weakens=True)
    elif strength == Strength.WEAK:
        text = (
            "Only short attacks, or single black-box ones, ran. A model can withstand these and "
            "still fall to every stronger attack. Add --attack audit."
        )
        yield Check(key="weak_attacks", title="Weak attacks", text=text, weakens=True)
    elif strength == Strength.ITERATIVE:
        text = "Single attacks miss images that the audit breaks. Add --attack audit to be sure."
        yield Check(key="no_audit", title="No audit", text=text, weakens=False)
