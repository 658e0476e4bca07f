"""The paper's rows, each with the runs that follow its recipe."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lisa_models.analysis.paper import DEIT_SMALL_RIVALS, DETECTION, PAPER_ROWS, SEGMENTATION
from lisa_models.analysis.tables.logs import Run
from lisa_models.analysis.tables.recipes import departures, recipe_of


@dataclass(frozen=True)
class Row:
    method: str
    model: str
    attention: str
    paper: dict[str, float | None]  # None where the paper gives no figure
    runs: list[Run] = field(default_factory=list)

    @property
    def recipe(self) -> Path:
        return recipe_of(self.method, self.model, self.attention)


def paper_tables() -> dict[str, list[Row]]:
    top1 = {("classifier", *key): (row.top1,) for key, row in PAPER_ROWS.items()}
    rivals = {("classifier", "lisa_deit_small", name): (top,) for name, top in DEIT_SMALL_RIVALS.items()}
    precisions = [f"{kind} AP{overlap}" for kind in ("box", "mask") for overlap in ("", "50", "75")]
    tables: dict[str, tuple[Sequence[str], dict]] = {
        "ImageNet-1K (the paper's Tables 1 and 2)": (["top-1"], top1),
        "ADE20K (the paper's Tables 2 and 3)": (["mIoU", "mAcc"], SEGMENTATION),
        "COCO (the paper's Table 4)": (precisions, DETECTION),
        "Other attentions on ImageNet-1K (the paper's Table 5)": (["top-1"], rivals),
    }
    return {
        title: [
            Row(method, model, attention, dict(zip(names, scores, strict=True)))
            for (method, model, attention), scores in rows.items()
        ]
        for title, (names, rows) in tables.items()
    }


def place(runs: Sequence[Run], tables: dict[str, list[Row]]) -> list[tuple[Run, list[str]]]:
    """Add each run to its row. Returns the runs that belong in none, each with the reasons."""
    rows = {(row.method, row.model, row.attention): row for table in tables.values() for row in table}
    others = []
    for run in runs:
        attention = run.options.get("attention") or "lisa"
        if (row := rows.get((run.method, run.model, attention))) is None:
            others.append((run, [f"the paper has no such row: {run.method}, {run.model}"]))
        elif reasons := departures(run, attention):
            others.append((run, reasons))
        else:
            row.runs.append(run)
    return others
