"""The sentences that the terminal and the pages share."""

import math
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from sagm_robust.evaluation.store import Record

NORMS = {"linf": "L∞", "l2": "L2", "l1": "L1", "l0": "L0"}
SIGNIFICANT = 0.05


class Verdict(NamedTuple):
    tone: str
    """good, mixed or bad."""
    title: str


class Advice(NamedTuple):
    text: str
    command: str | None = None


def printable(text: object) -> str:
    """Users' text with control characters and stray bytes spelled out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def percent(share: float | None) -> str:
    return "–" if share is None else f"{share:.1%}"


def points(change: float) -> str:
    return f"{100 * change:+.1f}".replace("-", "−")


def span(interval: Sequence[float]) -> str:
    return " to ".join(map(percent, interval))


def number(value: float | None) -> str:
    return "–" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def p_value(value: float) -> str:
    return "p < 0.001" if value < 0.001 else f"p = {value:.3f}"


def radius(threat: Record) -> str:
    """As a user would type it: 8/255 or 0.3."""
    levels = 255 * threat["eps"]
    whole = threat["norm"] == "linf" and math.isclose(levels, round(levels))
    return f"{round(levels)}/255" if whole and levels % 51 else f"{threat['eps']:.12g}"


def distance(value: float | None, threat: Record) -> str:
    """In the same unit as the radius."""
    if value is not None and radius(threat).endswith("/255"):
        return f"{255 * value:.2g}/255"
    return number(value)


def threat_name(threat: Record) -> str:
    return f"{NORMS[threat['norm']]} {radius(threat)}"


def threat_meaning(summary: Record) -> str:
    """What the attacker may do, for a reader who has never met a norm."""
    threat, values = summary["threat"], math.prod(summary["data"]["shape"])
    eps, whole = threat["eps"], "of the way from black to white"
    text = {
        "linf": f"shift each pixel by up to {100 * eps:.2g}% {whole}",
        "l2": f"make a change as large as shifting every pixel by "
        f"{100 * eps / math.sqrt(values):.2g}% {whole}, or gather it on fewer pixels",
        "l1": f"make changes that add up to turning {eps:g} pixel values from black to white",
        "l0": f"rewrite up to {eps:g} pixel values",
    }[threat["norm"]].replace("1e+02", "100")
    text += ", inside the mask only" if threat["mask"] else ""
    text += ", in whole 8-bit steps" if threat["grid"] else ""
    if (target := threat["target"]) is not None:
        name = summary["data"]["classes"][target] if isinstance(target, int) else None
        text += f", aiming at the class {name}" if name else f", aiming at a {target} class"
    return f"The attacker may {text} ({threat_name(threat)})."


def doubts(summary: Record) -> list[Record]:
    return [check for check in summary["checks"] if check["weakens"]]


def verdict(summary: Record) -> Verdict:
    """A good verdict needs the low end of the interval to earn it, and no open doubt."""
    clean = summary["clean_accuracy"]
    if not summary["threat"]["eps"]:
        return Verdict("mixed", "Not attacked: the radius is 0")
    if summary["robust_accuracy"] <= clean / 4:
        return Verdict("bad", "Easily fooled")
    if doubts(summary):
        return Verdict("mixed", "Not shown to be robust")
    if summary["robust_interval"][0] < 3 * clean / 4:
        return Verdict("mixed", "Partly robust")
    return Verdict("good", "Mostly withstands these attacks")


def advice(summary: Record) -> Advice:
    """What to do next."""
    threat, architecture = summary["threat"], summary["model"]["architecture"]
    tone = verdict(summary).tone
    if not threat["eps"]:
        return Advice("Evaluate again with a radius above 0.")
    if tone != "bad" and doubts(summary):
        return Advice("Settle the warnings before you rely on this figure.")
    if tone != "bad":
        return Advice(
            "Confirm it with more images (--limit) and a longer search (--effort 4). "
            "To keep it from slipping, run evaluate in CI with --fail-under."
        )
    if not architecture or threat["norm"] not in ("linf", "l2"):
        return Advice(
            "Harden it: add this callback to your Lightning Trainer, retrain, and compare.",
            f'AdversarialCallback(Threat("{threat["norm"]}", {radius(threat)}), harden=True)',
        )
    command = ["sagm-robust", "train", "--adv", "--model", architecture]
    command += ["--dataset", source] if (source := summary["data"]["source"]) else []
    command += ["--norm", "l2"] if threat["norm"] == "l2" else []
    return Advice(
        "Harden it by training on attacked images, then evaluate again and compare.",
        shlex.join([*command, "--eps", radius(threat)]),
    )


def examples(summary: Record) -> str | None:
    if not (counts := summary["examples"]):
        return None
    text = f"{counts['saved']:,} examples are saved as PNG."
    if lost := counts["lost_to_rounding"]:
        text += f" {lost:,} more were lost to 8-bit rounding"
        text += "." if summary["threat"]["grid"] else "; --grid finds ones that survive it."
    return text


def change_verdict(comparison: Record) -> Verdict:
    robust = comparison["robust"]
    if robust["p_value"] >= SIGNIFICANT:
        return Verdict("mixed", "No clear change in robustness")
    if doubts(comparison):
        return Verdict("mixed", f"Seems {'more' if robust['change'] > 0 else 'less'} robust")
    return Verdict("good", "More robust") if robust["change"] > 0 else Verdict("bad", "Less robust")


def change_advice(comparison: Record) -> Advice:
    clean, tone = comparison["clean"], change_verdict(comparison).tone
    if doubts(comparison):
        return Advice("Settle the warnings before you rely on this comparison.")
    if tone == "mixed":
        return Advice("To see a smaller change, evaluate both models on more images (--limit).")
    if tone == "bad":
        return Advice("Keep the earlier model, or harden the new one for longer.")
    if clean["change"] < 0 and clean["p_value"] < SIGNIFICANT:
        return Advice(f"Weigh the gain against {points(clean['change'])} points on normal images.")
    return Advice("Keep the new model: it shows no clear loss on normal images.")
