"""Everything that decides what a training run produces."""

from dataclasses import dataclass

from sagm_robust.core.errors import require_positive


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The options of `sagm-robust train`. None picks a default that suits the data."""

    model: str | None = None
    dataset: str | None = None
    size: int | None = None
    faces: bool = False
    init: str | None = None
    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    seed: int = 0
    adv: bool = False
    norm: str = "linf"
    eps: float | None = None
    attacks: tuple[str, ...] = ()
    queries: int | None = None
    steps: int = 2
    share: float = 1.0
    objective: str = "cross-entropy"
    half: bool = False

    def __post_init__(self) -> None:
        require_positive(size=self.size, epochs=self.epochs, batch_size=self.batch_size, lr=self.lr)
