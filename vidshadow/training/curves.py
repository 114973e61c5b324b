"""Training history: averaging of metrics, and loss curves as SVG."""

import numpy as np

from vidshadow.html_report import render_report

CHART_WIDTH, CHART_HEIGHT, COLUMN_COUNT = 300, 150, 3


def render_loss_curves(history: list[dict[str, float]]) -> str:
    """Return an SVG document with one chart against "step" for every other key in `history`."""
    names = [name for name in dict.fromkeys(name for row in history for name in row) if name != "step"]
    last_step, charts = history[-1]["step"], []
    for index, name in enumerate(names):
        steps, values = np.array([(row["step"], row[name]) for row in history if name in row]).T
        x = 55 + (CHART_WIDTH - 75) * steps / max(last_step, 1)
        y = CHART_HEIGHT - 30 - (CHART_HEIGHT - 60) * (values - values.min()) / (np.ptp(values) or 1)
        origin = index % COLUMN_COUNT * CHART_WIDTH, index // COLUMN_COUNT * CHART_HEIGHT
        points = np.column_stack([x, y]).round(1).ravel().tolist()
        charts.append({"name": name, "origin": origin, "points": points, "min": values.min(), "max": values.max()})
    return render_report(
        "training/curves.html",
        charts=charts,
        last_step=int(last_step),
        chart_width=CHART_WIDTH,
        chart_height=CHART_HEIGHT,
        column_count=COLUMN_COUNT,
    )


def average_metrics(rows: list[dict[str, float]]) -> dict[str, float]:
    """Return the mean over `rows` of each key of the first row."""
    return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]} if rows else {}
