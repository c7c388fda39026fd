"""The files of a real collection of evals load, and the manual's figures are the true ones."""

import pytest
from integrations.framework_rig import CHECKOUT

pytest.importorskip("inspect_ai", reason="needs the extra inspect-ai")

from integrations.count_inspect_evals import count, figures


def test_nine_in_ten_load():
    wheels = list(CHECKOUT.glob(".venv/wheels/inspect_evals-0.28.0-*.whl"))
    if not wheels:
        pytest.skip("needs the wheel of inspect_evals, which tests/run downloads")
    for kind, outcomes in count(wheels[0]).items():
        numbers = total, loaded, _, _ = figures(outcomes)
        assert loaded >= 0.9 * total > 100
        assert f"| {kind} | {' | '.join(map(str, numbers))} |" in (CHECKOUT / "docs/inspect.md").read_text()
