"""Errors that are the caller's to fix."""


class InputError(ValueError):
    """Bad input. The message is one line that names the cause and the cure."""


class NoGradientsError(InputError):
    """A gradient attack met a model that only gives scores."""


def require_positive(**settings: float | None) -> None:
    """Refuse any setting that is given and not above zero."""
    for name, value in settings.items():
        if value is not None and not value > 0:
            raise InputError(f"{name} must be above 0, not {value}.")
