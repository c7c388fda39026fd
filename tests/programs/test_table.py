"""Each program of table.toml works under the default policy. `tests/run --all-programs` runs them all."""

import pytest
from probes import out
from programs.table import chosen_rows

import jailer

ROWS = chosen_rows()


@pytest.mark.parametrize("name", ROWS)
def test_a_program_works(name):
    result = jailer.run(ROWS[name]["run"], files=ROWS[name].get("files", {}), timeout=600)
    assert out(result).splitlines()[-1].strip() == "42", result.stderr
