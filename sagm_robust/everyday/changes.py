"""The everyday changes, and their parameters at each severity and image size.

Where a change has a counterpart in Hendrycks and Dietterich 2019, "Benchmarking Neural Network
Robustness to Common Corruptions and Perturbations", arXiv:1903.12261, its parameters at 32 and 224
pixels are those of the benchmark's CIFAR-10 and ImageNet generators. The others were not tuned.
docs/everyday.md lists them all, and what differs.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from sagm_robust.everyday import blur, detail, light, noise
from sagm_robust.everyday.rng import RowRNG

SEVERITIES = (1, 2, 3, 4, 5)
_SMALL, _LARGE = 32, 224

Effect = Callable[..., Tensor]
"""From images of shape (N, C, H, W), their `RowRNG` and the parameters, to unclipped images."""


@dataclass(frozen=True)
class Scale:
    """One parameter, by severity, for images whose shorter side is 32 (`small`) or 224 (`large`).

    Without `large` it is the same at every size. A length `in_pixels` is interpolated linearly, and
    beyond those sizes keeps its share of the side. Any other is interpolated on logarithmic scales,
    and stays as it is beyond them.
    """

    small: Sequence[float]
    large: Sequence[float] | None = None
    in_pixels: bool = False

    def at(self, severity: int, side: int) -> float:
        """The value at that `severity`, for images with that shorter `side`."""
        small, large = self.small[severity - 1], (self.large or self.small)[severity - 1]
        held = min(max(side, _SMALL), _LARGE)
        if self.in_pixels:
            return (small + (large - small) * (held - _SMALL) / (_LARGE - _SMALL)) * side / held
        return small * (large / small) ** math.log(held / _SMALL, _LARGE / _SMALL)


@dataclass(frozen=True)
class Change:
    """One way in which pictures go wrong.

    Args:
        title: Its name for people.
        kind: Its key in `KINDS`.
        effect: Makes it.
        scales: The effect's parameters.
        needs_colour: Whether it has a meaning only for RGB images.
    """

    title: str
    kind: str
    effect: Effect
    scales: Sequence[Scale]
    needs_colour: bool = False

    def __call__(self, images: Tensor, rng: RowRNG, severity: int) -> Tensor:
        """`images` changed at that `severity`, with random numbers from `rng`."""
        values = (scale.at(severity, min(images.shape[2:])) for scale in self.scales)
        return self.effect(images, rng, *values).clamp(0, 1)


KINDS = {
    "noise": "Noise",
    "blur": "Blur",
    "light": "Bad light",
    "compression": "Compression",
    "occlusion": "Partly hidden",
}

# fmt: off
CHANGES = {
    "gaussian-noise": Change("Grain", "noise", noise.gaussian_noise, [
        Scale((0.04, 0.06, 0.08, 0.09, 0.1), (0.08, 0.12, 0.18, 0.26, 0.38))]),
    "shot-noise": Change("Low-light noise", "noise", noise.shot_noise, [
        Scale((500, 250, 100, 75, 50), (60, 25, 12, 5, 3))]),
    "impulse-noise": Change("Dead pixels", "noise", noise.impulse_noise, [
        Scale((0.01, 0.02, 0.03, 0.05, 0.07), (0.03, 0.06, 0.09, 0.17, 0.27))]),
    # The benchmark smooths a hard disc. At 32 pixels these soft discs spread as far as those do.
    "defocus-blur": Change("Out of focus", "blur", blur.defocus_blur, [
        Scale((0.05, 0.19, 0.43, 0.5, 1.08), (2.5, 3.5, 5.5, 7.5, 9.5), in_pixels=True)]),
    # At 32 pixels the benchmark has 2 twice, with tails cut at different places.
    "motion-blur": Change("Camera shake", "blur", blur.motion_blur, [
        Scale((1, 1.5, 2, 2.25, 2.5), (3, 5, 8, 12, 15), in_pixels=True)]),
    "zoom-blur": Change("Zoom blur", "blur", blur.zoom_blur, [
        Scale((0.05, 0.1, 0.15, 0.2, 0.25), (0.1, 0.15, 0.2, 0.24, 0.3))]),
    "brightness": Change("Too bright", "light", light.brightness, [
        Scale((0.05, 0.1, 0.15, 0.2, 0.3), (0.1, 0.2, 0.3, 0.4, 0.5))]),
    "darkness": Change("Too dark", "light", light.darkness, [
        Scale((1, 2, 3, 4, 5))]),
    "contrast": Change("Low contrast", "light", light.contrast, [
        Scale((0.75, 0.5, 0.4, 0.3, 0.15), (0.4, 0.3, 0.2, 0.1, 0.05))]),
    "fog": Change("Fog", "light", light.fog, [
        Scale((0.2, 0.5, 0.75, 1, 1.5), (1.5, 2, 2.5, 2.5, 3)),
        Scale((3, 3, 2.5, 2, 1.75), (2, 2, 1.7, 1.5, 1.4))]),
    "colour-cast": Change("Colour cast", "light", light.colour_cast, [
        Scale((0.1, 0.2, 0.3, 0.4, 0.5))], needs_colour=True),
    "jpeg": Change("JPEG", "compression", detail.jpeg, [
        Scale((80, 65, 58, 50, 40), (25, 18, 15, 10, 7))]),
    "pixelate": Change("Low resolution", "compression", detail.pixelate, [
        Scale((0.95, 0.9, 0.85, 0.75, 0.65), (0.6, 0.5, 0.4, 0.3, 0.25))]),
    "cover": Change("Grey square", "occlusion", detail.cover, [
        Scale((0.1, 0.2, 0.3, 0.4, 0.5))]),
    "dirt": Change("Dirty lens", "occlusion", detail.dirt, [
        Scale((0.02, 0.04, 0.08, 0.12, 0.18))]),
}
# fmt: on
