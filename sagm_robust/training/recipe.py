"""Everything that decides what a training run produces."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from sagm_robust.core.errors import InputError, require_positive
from sagm_robust.core.shipped import shipped
from sagm_robust.models.source import ModelSource

EDITION = 5
"""Numbers the defaults. It rises when they change, and an unfinished run keeps its own."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The options of `sagm-robust train`. None picks a default that suits the data.

    Args:
        model: A built-in architecture, or any model that has trainable weights.
        weights: A file of weights for a factory's network.
        output: The name or position of the scores, for a network with several outputs.
        classes: Its class names in the order of its outputs, with commas between.
        dataset: A named data set, or the user's own.
        size: The side, in pixels, that pictures are resized to.
        faces: Whether pictures are cropped to the detected face.
        mean: What the user's network or loader expects to be subtracted from [0, 1] pixels.
        std: What they are then divided by.
        pixel_max: The stored value that means white.
        init: The model whose weights a built-in architecture starts from.
        epochs: The length of the run.
        batch_size: The size of a batch, over all processes.
        lr: The peak learning rate.
        seed: The seed of the first weights, the order, the augmentation and the attacks.
        adv: Whether to harden.
        certify: Whether to train for proofs, on interval bounds.
        noise: The standard deviation of Gaussian noise on every image, for randomised smoothing.
        threats: Threats as `--threat` spells them, in place of the usual ball.
        norm: The norm of the threat.
        eps: Its radius.
        attacks: The names of attacks to train on, in place of the default.
        queries: Their budget for each image.
        steps: The default attack's gradient steps for each image and epoch.
        overshoot: The radius to train at, over the one that is measured.
        restart_noise: The noise on a resumed perturbation, as a share of the radius.
        share: The part of each batch that is perturbed.
        objective: The name of the training loss.
        half: Whether matrices are stored in 16 bits.
        precision: Lightning's name for the arithmetic, such as "bf16-mixed".
        channels_last: Whether the network gets its images in that memory layout.
        optimiser: "muon" or "adamw".
        edition: The edition of the defaults.
    """

    model: str | None = None
    weights: str | None = None
    output: str | None = None
    classes: str | None = None
    dataset: str | None = None
    size: int | None = None
    faces: bool = False
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    pixel_max: float | None = None
    init: str | None = None
    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    seed: int = 0
    adv: bool = False
    certify: bool = False
    noise: float | None = None
    threats: tuple[str, ...] = ()
    norm: str = "linf"
    eps: float | None = None
    attacks: tuple[str, ...] = ()
    queries: int | None = None
    steps: int | None = None
    overshoot: float | None = None
    restart_noise: float | None = None
    share: float = 1.0
    objective: str | None = None
    half: bool = False
    precision: str | None = None
    channels_last: bool | None = None
    optimiser: str | None = None
    edition: int = EDITION

    def __post_init__(self) -> None:
        require_positive(size=self.size, epochs=self.epochs, batch_size=self.batch_size, lr=self.lr)
        require_positive(steps=self.steps, overshoot=self.overshoot, noise=self.noise)

    @property
    def hardens(self) -> bool:
        """Whether it trains against its threats, by attacks or by bounds."""
        return self.adv or self.certify

    @property
    def usual_network(self) -> str:
        """The architecture to build if none is named."""
        return "small-cnn" if self.certify else "lenet5"

    def source(self, download: bool = False) -> ModelSource | None:
        """The model that training starts from, or None for a new network. It may `download`."""
        from sagm_robust.models.architectures import ARCHITECTURES

        model = self.model or self.usual_network
        word = re.fullmatch(r"[\w-]+", model) and model not in shipped()
        if model in ARCHITECTURES or (word and not os.path.exists(model)):
            if self.weights or self.output or self.classes:
                raise InputError("--weights, --output and --classes are for a network of your own.")
            if not self.init:
                return None
            return ModelSource(self.init, mean=self.mean, std=self.std, download=download)
        if self.init:
            raise InputError("--init is for built-in networks: give yours its --weights.")
        return ModelSource(
            model, weights=self.weights, mean=self.mean, std=self.std, size=self.size,
            faces=self.faces, output=self.output, classes=self.classes, download=download,
        )  # fmt: skip
