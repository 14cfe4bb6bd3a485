"""However the code is arranged, each method moves the weights as earlier releases did."""

import json
import runpy
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PROGRAM, RECORDED = runpy.run_path(str(HERE / "steps.py")), json.loads((HERE / "steps.json").read_text())


@pytest.mark.parametrize("is_fast", ["1", "0"])
@pytest.mark.parametrize("case", RECORDED)
def test_a_few_seeded_steps(case, is_fast, monkeypatch):
    monkeypatch.setenv("WORKBOOK_FAST", is_fast)
    (norms, total), (recorded_norms, recorded_total) = PROGRAM["update_of"](case), RECORDED[case]
    moved, recorded_moved = ([norm for norm in one if norm] for one in (norms, recorded_norms))
    assert moved == pytest.approx(recorded_moved, rel=2e-3, abs=1e-5)
    assert total == pytest.approx(recorded_total, rel=2e-3, abs=2e-3)
