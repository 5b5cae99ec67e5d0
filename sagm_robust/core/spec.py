"""What a model expects and says, so that data can be prepared for it."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Spec:
    """Fields are None where the model does not say."""

    shape: tuple[int, int, int] | None = None
    """Channels, height and width of one input image."""
    classes: tuple[str, ...] | None = None
    """Class names, in the order of the outputs."""
    dataset: str | None = None
    """The named data set that the model was trained on."""
    crop: float = 1.0
    """The share of a resized picture's shorter side that the centre crop keeps."""
    interpolation: str = "bilinear"
    faces: bool = False
    """Whether pictures are cropped to a detected face first."""
