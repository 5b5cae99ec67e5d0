"""The default verdict: a cascade of gradient attacks and SAGM."""

from sagm_robust.attacks.audit.attack import Audit

__all__ = ["Audit"]
