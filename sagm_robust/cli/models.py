"""`sagm-robust models`."""

import json

from rich.console import Console
from rich.table import Table


def models() -> None:
    """List the shipped models, which --model takes by name."""
    from safetensors import safe_open

    from sagm_robust.core.shipped import shipped

    table = Table("Name", "Architecture", "Data set", "Input", "File", box=None)
    for name, path in shipped().items():
        with safe_open(path, "numpy") as file:
            header = file.metadata()
        expects = json.loads(header["preprocessing"])
        shape, size = "×".join(map(str, expects["shape"])), f"{path.stat().st_size / 1e6:.1f} MB"
        table.add_row(name, header["architecture"], expects["dataset"], shape, size)
    Console().print(table)
