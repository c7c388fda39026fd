"""Init's side of the wire."""

import subprocess
from pathlib import Path

import pytest
from leftovers import eventually
from probes import needs

import jailer
from jailer._jail.instance import Instance
from jailer._jail.setup.plan import Plan
from jailer._jail.spec import JailSpec
from jailer._jail.wire import channel
from jailer._jail.wire.native import lib
from jailer._jail.wire.steps import CWD, Steps, encode

HERE = Path(__file__).parent
NATIVE = HERE.parent.parent / "native"


@needs("clang")
def test_the_decoder_survives_fuzzing(tmp_path):
    fuzzer, corpus = tmp_path / "fuzzer", tmp_path / "corpus"
    flags = ["-g", "-O1", "-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all", f"-I{NATIVE}"]
    subprocess.run(["clang", *flags, HERE / "fuzz_decode.c", NATIVE / "decode.c", "-o", fuzzer], check=True)
    corpus.mkdir()
    for number, step in enumerate(Plan(JailSpec(jailer.Policy(), lasting=True)).steps()):
        (corpus / str(number)).write_bytes(step.data)
    done = subprocess.run(
        [fuzzer, corpus, "-seed=1", "-runs=300000", "-max_len=512"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "Done 300000 runs" in done.stderr, done.stderr[-3000:]


@pytest.mark.parametrize("damage", [b"\xff\xff" + bytes(6), bytes(7)], ids=["unknown operation", "cut short"])
def test_a_damaged_program_runs_no_step_and_ends_the_jail(tmp_path, damage, nothing_left):
    jail = Instance(Plan(JailSpec(jailer.Policy(writable=[tmp_path]), lasting=True)))
    try:
        jail.start(jail.plan.program(None))
        jail.ask(Steps().do("MKDIR", CWD, f"{tmp_path}/sound", 0o755).do("SEND", 0, 0))
        (step,) = Steps().do("MKDIR", CWD, f"{tmp_path}/damaged", 0o755)
        jail.init.tell(encode([step, step._replace(data=damage)]))
        assert eventually(lambda: not jail.init.is_alive())
    finally:
        jail.close()
    assert [path.name for path in tmp_path.iterdir()] == ["sound"]


def test_python_numbers_the_records_as_c_does():
    for name in ("STARTED", "SENT", "WAITING", "FAILED", "EXITED", "REFUSED"):
        assert getattr(channel, name) == getattr(lib, f"RECORD_{name}")
