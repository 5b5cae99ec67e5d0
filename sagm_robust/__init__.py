"""Learn how easily an image classifier is fooled, harden it, and prove the gain."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sagm_robust.api.comparison import compare as compare
    from sagm_robust.api.evaluation import evaluate as evaluate
    from sagm_robust.attacks import *  # noqa: F403
    from sagm_robust.core.access import Access as Access
    from sagm_robust.core.attack import Attack as Attack
    from sagm_robust.core.ball import Threat as Threat
    from sagm_robust.core.box import BoxThreat as BoxThreat
    from sagm_robust.core.errors import GateFailedError as GateFailedError
    from sagm_robust.core.errors import GateUndecidedError as GateUndecidedError
    from sagm_robust.core.errors import InputError as InputError
    from sagm_robust.core.patch import Patch as Patch
    from sagm_robust.core.result import Result as Result
    from sagm_robust.core.scorer import Scorer as Scorer
    from sagm_robust.core.spatial import Spatial as Spatial
    from sagm_robust.core.threat import ThreatModel as ThreatModel
    from sagm_robust.everyday.sweep import everyday_accuracy as everyday_accuracy
    from sagm_robust.everyday.threat import Corruptions as Corruptions
    from sagm_robust.models.loading import load_model as load_model
    from sagm_robust.proofs.certificate import Certificate as Certificate
    from sagm_robust.proofs.certificate import certify as certify
    from sagm_robust.proofs.smoothing import Smoothed as Smoothed
    from sagm_robust.proofs.tracing import NoBoundsError as NoBoundsError
    from sagm_robust.training.callback import AdversarialCallback as AdversarialCallback

__version__ = "0.2.0"

# Names load on first use: torch takes seconds to import, and `--help` and `compare` need none.
_HOMES = {
    "AdversarialCallback": "training.callback",
    "Access": "core.access",
    "Attack": "core.attack",
    "BoxThreat": "core.box",
    "Corruptions": "everyday.threat",
    "Certificate": "proofs.certificate",
    "GateFailedError": "core.errors",
    "GateUndecidedError": "core.errors",
    "InputError": "core.errors",
    "Patch": "core.patch",
    "NoBoundsError": "proofs.tracing",
    "Result": "core.result",
    "Scorer": "core.scorer",
    "Spatial": "core.spatial",
    "Smoothed": "proofs.smoothing",
    "Threat": "core.ball",
    "ThreatModel": "core.threat",
    "certify": "proofs.certificate",
    "compare": "api.comparison",
    "evaluate": "api.evaluation",
    "everyday_accuracy": "everyday.sweep",
    "load_model": "models.loading",
}


def __dir__() -> list[str]:
    return [*globals(), *__getattr__("__all__")]


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return [*_HOMES, *(kind.__name__ for kind in __getattr__("ATTACKS").values())]
    if home := _HOMES.get(name, "attacks" if name[0].isupper() else None):
        return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
