"""Reasons to doubt a verdict, in plain words, with what was done about each."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sagm_robust.attacks.audit import Audit
from sagm_robust.core.result import Symptom
from sagm_robust.evaluation.plan import Plan
from sagm_robust.evaluation.store import Record, Table


@dataclass(frozen=True)
class Check:
    key: str
    title: str
    text: str
    weakens: bool
    """Whether the model may be much less robust than the figure says."""
    images: int | None = None


_USE_AUDIT = "Add --attack audit for a verdict that copes with this."

# Each symptom's title, its meaning, and the audit's response.
_SYMPTOMS = {
    Symptom.NAN_ANSWERS: (
        "The model returned NaN",
        "Some answers were not numbers. Each one counts as a wrong answer.",
        "",
    ),
    Symptom.NO_GRADIENTS: (
        "A black-box figure",
        "The model gives scores but no gradients, so it was attacked by trial and error alone. "
        "Someone who has its weights may do better: evaluate the PyTorch model if you have it.",
        "",
    ),
    Symptom.ZERO_GRADIENTS: (
        "Zero gradients",
        "A step that cannot be differentiated, such as rounding the input, hides the gradients. "
        "That blinds simple attacks without making the model safer.",
        "The audit passed gradients straight through any rounding, and spent many more queries.",
    ),
    Symptom.NAN_GRADIENTS: (
        "NaN gradients",
        "Some gradients were not numbers, which blinds simple attacks.",
        "The audit ignored those values and leaned on queries, which need no gradients.",
    ),
    Symptom.SATURATED: (
        "Saturated scores",
        "The logits are so large that probabilities round to 0 and 1, which stalls the usual loss.",
        "The audit used the margin between logits, which does not saturate.",
    ),
    Symptom.RANDOM_ANSWERS: (
        "Random answers",
        "The same image got different scores on two passes, so one answer may be luck.",
        "The audit averaged repeated passes and gradients, and the verdict rests on those alone.",
    ),
    Symptom.BLACK_BOX_WON: (
        "Black-box beat white-box",
        "Trial and error broke images that gradients had not, so the gradients mislead here.",
        "The audit spent more queries on every image where they were gaining.",
    ),
    Symptom.STILL_IMPROVING: (
        "Still improving",
        "Some images held while the attack was still gaining on them.",
        "The audit ran longer on those. A higher --effort may break a few more.",
    ),
}


def checks(manifest: Record, plan: Plan, rows: Table) -> list[Check]:
    """The checks that fired, those that weaken the verdict first."""
    audited = any(isinstance(attack, Audit) for attack in plan.attacks.values())
    found = list(_symptoms(Symptom(manifest["model"]["symptoms"]), plan, rows, audited))
    if plan.threat.eps and manifest["model"]["gradients"]:
        found += _overtaken(plan, rows)
    if plan.threat.eps and rows["robust"].any():  # nothing can be lower than zero
        found += _weak_choices(manifest["model"]["gradients"], plan, rows, audited)
    return sorted(found, key=lambda check: not check.weakens)


def _symptoms(probed: Symptom, plan: Plan, rows: Table, audited: bool) -> Iterator[Check]:
    for symptom, (title, meaning, response) in _SYMPTOMS.items():
        flagged = rows["symptoms"] & int(symptom) > 0
        if symptom == Symptom.STILL_IMPROVING:
            flagged &= rows["robust"]
        if not flagged.any() and symptom not in probed:
            continue
        if response and plan.threat.eps:
            meaning += f" {response if audited else _USE_AUDIT}"
        unanswered = symptom == Symptom.NO_GRADIENTS or (bool(response) and not audited)
        weakens = unanswered and bool(plan.threat.eps and rows["robust"].any())
        count = None if symptom in probed else int(flagged.sum())
        yield Check(str(symptom.name).lower(), title, meaning, weakens, count)


def _overtaken(plan: Plan, rows: Table) -> Iterator[Check]:
    """Images that only the black-box attacks broke."""
    white = [n for n, a in plan.attacks.items() if a.access == "gradients" or isinstance(a, Audit)]
    black = [name for name in plan.attacks if name not in white]
    if not white or not black:
        return
    by_white, by_black = (
        np.any([rows[f"{name}_success"] for name in names], axis=0) for names in (white, black)
    )
    if count := int((rows["correct"] & ~rows["robust"] & by_black & ~by_white).sum()):
        yield Check(
            "black_box_ahead",
            "A black-box attack broke more",
            f"{' or '.join(black)} broke images that {' and '.join(white)} had left, using scores "
            "alone. The verdict counts them. If they are many, the gradients mislead, and the "
            "audit at a higher --effort may break more.",
            count > 0.05 * rows["correct"].sum() and bool(rows["robust"].any()),
            count,
        )


def _weak_choices(gradients: bool, plan: Plan, rows: Table, audited: bool) -> Iterator[Check]:
    if plan.target is not None:
        text = "Attacks aimed at one class. Without --target, any wrong answer will do: far easier."
        yield Check("targeted", "Targeted attacks only", text, True)
    for name, attack in plan.attacks.items():
        if not isinstance(attack, Audit):
            continue
        capped = attack.queries and rows[f"{name}_queries"][rows["robust"]] > 0.9 * attack.queries
        if attack.effort < 1 or np.any(capped):
            text = "A low --queries or --effort stopped it early. Drop them for a full verdict."
            yield Check("short_audit", "The audit was cut short", text, True)
    if audited or not gradients:
        return
    steps = [getattr(a, "steps", 0) for a in plan.attacks.values() if a.access == "gradients"]
    if all(count == 1 for count in steps):
        kind = "one-step or black-box" if steps else "black-box"
        text = (
            f"Only {kind} attacks ran, though the model has gradients. A model can withstand "
            "these and still fall to every stronger attack. Add --attack audit."
        )
        yield Check("weak_attacks", "Weak attacks", text, True)
    else:
        text = "Single attacks miss images that the audit breaks. Add --attack audit to be sure."
        yield Check("no_audit", "No audit", text, False)
