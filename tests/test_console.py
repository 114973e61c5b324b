from types import SimpleNamespace

import pytest

from vidshadow.cli import console
from vidshadow.pipeline.summary import format_shadow_fraction


def test_a_log_file_gets_one_progress_line_per_interval(capsys, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with console.show_progress() as progress:
        for clock.now in range(25):  # A resumed job: 500 of 1000 frames are done, and it adds 5 a second.
            progress(500 + 5 * clock.now, (500 + 5 * clock.now) / 1000)
    assert capsys.readouterr().err.splitlines() == [
        "progress: 55%, 550 frames, 5.0 frames/s, 0:01:30 left",
        "progress: 60%, 600 frames, 5.0 frames/s, 0:01:20 left",
    ]


@pytest.mark.parametrize(("fraction", "expected"), [(0, "no shadow found"), (1e-4, "under 0.1%"), (0.125, "12.5%")])
def test_a_summary_never_reports_zero_percent(fraction, expected):
    assert expected in format_shadow_fraction(fraction)
