"""Figures as a Markdown table. Columns named as ratios ("a/b") get a geometric mean."""

from statistics import geometric_mean


def markdown(rows):
    columns = list(dict.fromkeys(name for figures in rows.values() for name in figures))
    ratios = {c: [row[c] for row in rows.values() if c in row] for c in columns if "/" in c}
    if ratios and len(rows) > 1:
        rows = rows | {"geometric mean": {c: geometric_mean(v) for c, v in ratios.items()}}
    lines = [["", *columns], ["---"] * (1 + len(columns))]
    for name, figures in rows.items():
        cells = (figures.get(column, "") for column in columns)
        lines.append([name, *(f"{c:.4g}" if isinstance(c, float) else str(c) for c in cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
