"""Where the weights that ship with the package are."""

from pathlib import Path


def shipped() -> dict[str, Path]:
    """Shipped weight files by name: inside an installed wheel, or at the top of a checkout."""
    package = Path(__file__).parents[1]
    inside = package / "checkpoints"
    folder = inside if inside.is_dir() else package.parent / "checkpoints"
    return {path.stem: path for path in sorted(folder.glob("*.safetensors"))}
