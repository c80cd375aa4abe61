"""logger=tensorboard. It also shows how to write a logger: see `Logger` in loggers.py."""

import re
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from isotrain.errors import require
from isotrain.training.reports import Media, Table


class TensorBoard:
    def __init__(self, run_dir: Path, config: dict[str, Any], first_step: int) -> None:
        require("tensorboard", "tensorboard")
        from torch.utils.tensorboard import SummaryWriter

        # `purge_step` hides what a killed run logged after its last checkpoint.
        self._writer = SummaryWriter(run_dir / "tensorboard", purge_step=first_step, flush_secs=10)
        self.log_media(first_step, "config", yaml.safe_dump(config, sort_keys=False))

    def log(self, step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def log_media(self, step: int, name: str, item: Media) -> None:
        if isinstance(item, str):  # TensorBoard reads text as Markdown
            self._writer.add_text(name, textwrap.indent(item, "    "), step)
        elif isinstance(item, Table):
            head, *rows = ([_literal(cell) for cell in row] for row in [item.columns, *item.rows])
            lines = ("|".join(["", *row, ""]) for row in [head, ["-"] * len(head), *rows])
            self._writer.add_text(name, "\n".join(lines), step)
        else:
            self._writer.add_image(name, np.asarray(item.convert("RGB")), step, dataformats="HWC")

    def finish(self, summary: dict[str, Any]) -> None:
        self._writer.close()


def _literal(cell: Any) -> str:
    return re.sub(r"[^\w .,-]|_", lambda found: f"&#{ord(found[0])};", str(cell))
