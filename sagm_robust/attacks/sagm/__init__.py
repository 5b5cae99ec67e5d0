"""SAGM: self-adaptive differential evolution with a simulated gradient."""

from sagm_robust.attacks.sagm.attack import SAGM

__all__ = ["SAGM"]
