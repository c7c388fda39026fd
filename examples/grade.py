"""Grade many solutions to one problem, each in a jail that no other has used.

    python examples/grade.py [COUNT]

The problem: read a line of integers, and print the largest sum of a run of them that is not empty.
The solutions are generated here, with a known share of each kind of fault. The expected answer stays
outside the jail, so that a solution can neither read it nor forge a verdict.
"""

import argparse
import collections
import itertools
import random
import time
from collections.abc import Iterator

import jailer

ACCEPTED, WRONG, TIME, MEMORY, CRASH = "accepted", "wrong answer", "time limit", "memory limit", "crash"

CORRECT = """\
{first}, *{rest} = map(int, input().split())
{best} = {run} = {first}
for number in {rest}:
    {run} = max(number, {run} + number)
    {best} = max({best}, {run})
print({best})
"""
# What each kind of solution deserves, how many in a hundred are of that kind, and their source.
KINDS = [
    (ACCEPTED, 76, CORRECT),
    (WRONG, 14, CORRECT.replace("print({best})", "print({best} + 1)")),
    (CRASH, 6, CORRECT.replace("in {rest}:", "in {rest}[len({rest})]:")),
    (CRASH, 1, "import os\nos.abort()\n"),
    (MEMORY, 2, "{rest} = [bytearray(b'x') * 2**20 for _ in range(512)]\n" + CORRECT),
    (TIME, 1, "while True:\n    pass\n"),
]
NAMES = ["a", "b", "acc", "cur", "head", "result", "tail", "top", "total", "values"]


def solutions(count: int) -> Iterator[tuple[str, str]]:
    """Each solution's source, and the verdict that it deserves. The first few are one of each kind."""
    generator = random.Random(0)
    weights = [share for _, share, _ in KINDS]
    drawn = (generator.choices(KINDS, weights)[0] for _ in itertools.count())
    for deserved, _, source in itertools.islice(itertools.chain(KINDS, drawn), count):
        first, rest, best, run = generator.sample(NAMES, 4)
        yield source.format(first=first, rest=rest, best=best, run=run), deserved


def make_case() -> tuple[str, str]:
    generator = random.Random(1)
    numbers = [generator.randint(-100, 100) for _ in range(200)]
    answer = max(max(itertools.accumulate(numbers[start:])) for start in range(len(numbers)))
    return " ".join(map(str, numbers)) + "\n", str(answer)


def verdict(result: jailer.Result, answer: str) -> str:
    if result.status in (jailer.Status.CPU_TIME, jailer.Status.TIMEOUT):
        return TIME
    if result.status is jailer.Status.OOM:
        return MEMORY
    if not result.ok:
        # With no memory cgroup, the allocation fails and nothing is killed. A solution can imitate this,
        # but only to trade one failing verdict for another.
        ran_out = result.enforced["memory"] == "rlimit" and result.stderr.endswith("MemoryError\n")
        return MEMORY if ran_out else CRASH
    return ACCEPTED if result.stdout.split() == [answer] else WRONG


def main() -> int:
    parser = argparse.ArgumentParser(description="Grade generated solutions with a jailer.Pool.")
    parser.add_argument("count", nargs="?", type=int, default=10_000)
    count = parser.parse_args().count
    if count < 1:
        parser.error("count must be at least 1")

    question, answer = make_case()
    verdicts: collections.Counter[str] = collections.Counter()
    misjudged, began = 0, time.monotonic()
    with jailer.Pool(
        preload=[
            "collections",
            "itertools",
            "math",
        ],  # each solution gets a fork of a Python that has started
        memory="64M",
        cpu_time=0.5,  # the time limit; unlike the wall clock, it is fair on a busy machine
        timeout=10,  # for solutions that sleep
        max_output="64K",
        allow_weaker=["memory", "cpu_time"],  # rlimits, on a host with no cgroups
    ) as pool:
        results = pool.map((source for source, _ in solutions(count)), python=True, input=question)
        for (_, deserved), result in zip(solutions(count), results, strict=True):
            given = verdict(result, answer)
            verdicts[given] += 1
            misjudged += given != deserved
    seconds = time.monotonic() - began

    for name in (ACCEPTED, WRONG, TIME, MEMORY, CRASH):
        print(f"{name:<13}{verdicts[name]:>7}")
    print(f"{count} solutions in {seconds:.1f} s, {count / seconds:.0f} a second; {misjudged} misjudged")
    return 1 if misjudged else 0


if __name__ == "__main__":
    raise SystemExit(main())
