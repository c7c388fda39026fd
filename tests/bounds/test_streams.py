"""Output, a cell's answer, files that are fetched, and events: each at ten times its usual size or more."""

import pytest
from bounds.bounds_rig import DEEP, cost


@pytest.mark.parametrize(
    "flood",
    [
        "box.run('yes | head -c 40M; yes | head -c 40M >&2').truncated",
        "box.spawn('head -c 10M /dev/zero', tty=True).wait().truncated",
        "box.shell().run('yes | head -c 40M').truncated",
        "box.python().run('for _ in range(40): print(chr(120) * 2**20)').truncated",
    ],
    ids=["pipes", "terminal", "shell", "cell"],
)
def test_a_flood_of_output(flood):
    answer, mib = cost(f"answer = {flood}", max_output="1M")
    assert answer is True and mib < 20


def test_a_line_without_an_end_comes_in_parts():
    code = """
        process = box.spawn("head -c 160M /dev/zero", stream=True)
        answer = [len(line) for line in process.stdout]
    """
    answer, mib = cost(code, max_output="1M")
    assert answer == [16 << 20] * 10 and mib < 120


def test_single_bytes_that_wait_for_their_reader():
    code = """
        process = box.spawn(["python3", "drip.py"], stream=True)
        process.wait()
        answer = len(process.stdout.read())
    """
    # O_DIRECT makes each write a packet, which is read alone.
    drip = "import fcntl, os; fcntl.fcntl(1, fcntl.F_SETFL, os.O_DIRECT); [os.write(1, b'x') for _ in range(6000)]"
    drip = f"import os; os.write(1, bytes(2 << 20)); {drip}"
    answer, mib = cost(code, f"open('drip.py', 'w').write({drip!r})", max_output="1M")
    assert answer == (2 << 20) + 6000 and mib < 15


def test_nested_brackets_in_place_of_a_cells_answer():
    cell = "import os\nfor _ in range(640): os.write(4, (b'[' * 100 + b']' * 100 + b',') * 5000)"
    answer, mib = cost(f"answer = box.python().run({cell!r}).status")
    assert answer == "killed" and mib < 20


def test_a_huge_value_is_cut():
    answer, mib = cost("answer = len(box.python().run('chr(120) * (10 << 20)').value)")
    assert answer == 1 << 20 and mib < 20


def test_files_that_are_huge_endless_or_no_files():
    program = "os.system('truncate -s 1T huge; mkfifo fifo; ln -s loop loop; ln -s /dev/zero zero; ln -s /proc proc')"
    code = """
        names = ["huge", "fifo", "loop", "zero", "proc/self/pagemap"]
        answer = [refusal(lambda: box.read_file(name, max_size="4M")) for name in names]
        answer += [refusal(lambda: box.download(name, os.environ["TMPDIR"])) for name in (".", *names[:4])]
        answer.append(box.run("true", collect=["*"]).files == {})
    """
    answer, mib = cost(code, program)
    assert all(answer) and mib < 30


def test_collect_reads_one_endless_file_and_not_each():
    code = """
        from jailer._jail import files
        files.MAX_COLLECTED = 4 << 20
        box.run("ln -s /proc out; for _ in $(seq 30); do sleep 50 & done")
        read = lambda: int(Path("/proc/self/io").read_text().split()[1])
        earlier = read()
        answer = [[d.target for d in box.run("true", collect=["out/*/pagemap"]).denials], read() - earlier]
    """
    (denials, read), _ = cost(code)
    assert denials == ["collect"] and read < 12 << 20


def test_collect_keeps_no_more_names_than_it_may_return():
    code = """
        from jailer._jail import files
        files.MAX_COLLECTED_FILES = 50
        answer = len(box.run("true", collect=["**"]).files)
    """
    answer, mib = cost(code, DEEP.format(folders=["a" * 250] * 15, count=5000))
    assert answer == 50 and mib < 15


def test_a_listing_counts_wide_paths_by_their_memory():
    code = "answer = refusal(lambda: box.list_files(recursive=True))"
    answer, mib = cost(code, DEEP.format(folders=["😀", *["a" * 250] * 15], count=18_000))
    assert "256M of paths" in answer and mib < 30


def test_events_that_wait_for_a_stuck_handler():
    code = """
        import threading
        from jailer._audit import delivery
        delivery.MAX_WAITING_BYTES = 2 << 20
        going_on = threading.Event()
        with jailer.Sandbox(on_event=lambda event: going_on.wait(), max_output="1K") as other:
            answer = [other.run("head -c 300K /dev/zero | tee /dev/stderr").ok for _ in range(15)]
            going_on.set()
    """
    answer, mib = cost(code)
    assert all(answer) and mib < 25
