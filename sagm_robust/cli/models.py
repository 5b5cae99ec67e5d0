"""`sagm-robust models`."""


def models() -> None:
    """Placeholder."""
