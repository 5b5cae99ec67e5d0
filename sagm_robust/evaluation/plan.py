"""What to run, on which images, and in what chunks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, product
from numbers import Integral

import torch
from torch import Tensor

from sagm_robust.core.access import Access
from sagm_robust.core.attack import Attack, default_batch_size
from sagm_robust.core.errors import InputError, require_positive
from sagm_robust.core.inputs import checked_mask
from sagm_robust.core.threat import ThreatModel
from sagm_robust.data.imageset import ImageSet
from sagm_robust.evaluation.batch import SWEEP, AttackOptions
from sagm_robust.evaluation.digests import described
from sagm_robust.evaluation.manifest import AttackSetting, Probe, RunSettings, ThreatSetting
from sagm_robust.everyday.threat import Corruptions

MOST_THREATS = 32
_RULES = ("random", "least-likely")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The settings of a run. `sagm_robust.evaluate` describes each, under the same name.

    `threats` is put in a fixed order and loses its repeats, so that runs compare in any order.
    """

    threats: Sequence[ThreatModel]
    attacks: Mapping[str, Attack]
    limit: int | None = None
    seed: int = 0
    target: int | str | None = None
    mask: Tensor | None = None
    batch_size: int | None = None
    chunk_size: int | None = None
    save_images: bool = False
    skip_everyday: bool = False
    allow_chance: bool = False
    access: Access = Access.GRADIENTS
    proportional: bool = False
    threshold: float | None = None
    positive: int | str | None = None
    certify: bool = False
    smooth: float | None = None

    def __post_init__(self) -> None:
        for name in "limit", "seed", "batch_size", "chunk_size":  # which may be NumPy's
            if isinstance(value := getattr(self, name), Integral):
                object.__setattr__(self, name, int(value))
        require_positive(limit=self.limit, batch_size=self.batch_size, chunk_size=self.chunk_size)
        require_positive(smooth=self.smooth)
        if not 0 <= self.seed < 2**63:
            raise InputError(f"The seed must lie between 0 and 2^63, not {self.seed}.")
        object.__setattr__(self, "access", Access.named(self.access))
        if self.threshold is not None and not 0 < self.threshold < 1:
            raise InputError(
                f"The threshold is a probability between 0 and 1, not {self.threshold}."
            )
        if not isinstance(self.attacks, Mapping):
            raise InputError('Give the attacks by name, as in attacks={"pgd": PGD()}.')
        if not self.attacks:
            raise InputError("No attack was chosen: name at least one.")
        if SWEEP in self.attacks:
            raise InputError(f"{SWEEP} names the pass over everyday changes: rename that attack.")
        if not 0 < len(self.threats) <= MOST_THREATS:
            raise InputError(f"Give 1 to {MOST_THREATS} threats, not {len(self.threats)}.")
        for threat, attack in product(self.searched, self.attacks.values()):
            attack.check(threat, self.access)
        if any(math.isinf(threat.radius) for threat in self.threats):
            raise InputError("A verdict needs a finite radius.")
        ordered = sorted(
            self.threats, key=lambda t: (t.describe((1,)).name.split()[0], t.radius, repr(t))
        )
        object.__setattr__(self, "threats", [threat for threat, _ in groupby(ordered)])

    @property
    def searched(self) -> list[ThreatModel]:
        """The threats that the attacks run under. The others are tried in full."""
        return [threat for threat in self.threats if not isinstance(threat, Corruptions)]

    @property
    def options(self) -> AttackOptions:
        """The keywords for an attack, but for the target."""
        return {
            "seed": self.seed,
            "mask": self.mask,
            "batch_size": self.batch_size,
            "access": self.access,
        }

    def goal(self, data: ImageSet) -> int | str | None:
        """`target` as attacks on `data` take it."""
        if self.target is None or self.target in _RULES:
            return self.target
        return _class_index(self.target, data, "random, least-likely, ")

    def choose(self, data: ImageSet) -> ImageSet:
        """The seeded sample of `data` to judge, without the images of a fixed target class."""
        if isinstance(goal := self.goal(data), int):
            data = data.subset(data.labels != goal)
        if not len(data):
            raise InputError(f"{data.name} has no image to attack: check --dataset and --target.")
        if self.save_images and data.shape[0] not in (1, 3):
            raise InputError(f"A PNG cannot hold {data.shape[0]} channels: drop --save-images.")
        return self.draw(data, self.limit or default_count(data.shape))

    def draw(self, data: ImageSet, count: int) -> ImageSet:
        """The seeded sample of at most `count` images of `data`."""
        return data.sample(count, self.seed, proportional=self.proportional)

    def run_settings(self, data: ImageSet) -> RunSettings:
        """The settings as a run on `data` records them."""
        positive = 1 if self.positive is None else _class_index(self.positive, data, "")
        if len(data.classes) > 2 and (self.threshold, self.positive) != (None, None):
            raise InputError(
                f"--threshold and --positive need two classes, not {len(data.classes)}."
            )
        return RunSettings(
            save_images=self.save_images,
            access=self.access,
            threshold=self.threshold,
            positive=positive,
            certify=self.certify,
            smooth=self.smooth,
        )

    def chunk(self, data: ImageSet, device: torch.device) -> int:
        """A size that splits `data` evenly, into chunks that keep `device` busy.

        A chunk's last few images cost a thousand small calls, so a small model needs large chunks.
        """
        most = 512 if device.type == "cpu" else 1024
        busy = default_batch_size(torch.empty(0, *data.shape, device=device))
        size = self.chunk_size or min(max(2 * busy, 16), most)
        return math.ceil(len(data) / math.ceil(len(data) / size))

    def threat_settings(self, data: ImageSet) -> list[ThreatSetting]:
        """The threats as a run on `data` records them."""
        mask = None if self.mask is None else checked_mask(self.mask, torch.empty(1, *data.shape))
        if mask is not None and not mask.any():
            raise InputError("The mask lets no pixel change: make that part white, or 1.")
        return [
            ThreatSetting(
                **dict(t.describe(data.shape)),
                target=self.goal(data) if t in self.searched else None,
                mask=described(mask),
                exhaustive=t not in self.searched,
            )
            for t in self.threats
        ]

    def attack_settings(self, seen: Probe) -> dict[str, AttackSetting]:
        """The methods that run, as a run records them for a model that was `seen` so."""
        settings = {
            name: AttackSetting(settings=described(attack), access=seen.seen_by(attack.uses))
            for name, attack in (self.attacks.items() if self.searched else ())
        }
        if len(self.searched) < len(self.threats):
            settings[SWEEP] = AttackSetting(settings={"type": "Sweep"}, access=Access.LABELS)
        return settings


def _class_index(wanted: int | str, data: ImageSet, others: str) -> int:
    """A class's name wins over an index that reads the same."""
    if wanted in data.classes:
        return data.classes.index(str(wanted))
    if str(wanted).isdecimal() and int(wanted) < len(data.classes):
        return int(wanted)
    raise InputError(
        f"No class {wanted}: give a name such as {data.classes[0]}, {others}or an index below "
        f"{len(data.classes)}."
    )


def default_count(shape: tuple[int, ...]) -> int:
    """How many images of that `shape` to draw. Any two models are so judged on the same ones."""
    values = math.prod(shape)
    return 500 if values <= 32 * 32 else 250 if values <= 3 * 32 * 32 else 100
