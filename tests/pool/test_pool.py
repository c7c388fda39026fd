"""Every call gets a jail that no one has used."""

import asyncio
import concurrent.futures
import itertools
import os
import select
import signal

import pytest
from leftovers import children, eventually, jails, marker, processes_with
from probes import FORK_UNTIL_REFUSED, caller, out, spin, touch_memory

import jailer


@pytest.fixture(params=[[], ["json"]], ids=["plain", "preload"])
def preload(request):
    return request.param


def test_no_jail_is_used_twice_even_when_the_pool_runs_dry(preload):
    code = "import os; print(os.listdir('/dev/shm'), os.listdir()); open('/dev/shm/a', 'w'); open('b', 'w')"
    with jailer.Pool(1, preload=preload) as pool, concurrent.futures.ThreadPoolExecutor(4) as threads:
        calls = [lambda: pool.run_python(code), lambda: pool.run(["python3", "-c", code])] * 8
        assert {out(result) for result in threads.map(lambda call: call(), calls)} == {"[] []"}
    with pytest.raises(jailer.SandboxClosedError):
        pool.run("true")


def test_it_refills_in_the_background():
    with jailer.Pool(3) as pool:
        first = jails()
        pool.run("true")
        assert eventually(lambda: len(jails()) == 3 and len(jails() - first) == 1)


@pytest.mark.guest
def test_a_call_leaves_nothing_alive(preload):
    seconds = marker()
    with jailer.Pool(1, preload=preload) as pool:
        code = f"import subprocess, time; subprocess.Popen(['sleep', '{seconds}'], start_new_session=True)"
        assert pool.run_python(code).ok and processes_with(seconds) == []
        assert (
            pool.run_python(f"{code}; time.sleep(50)", timeout=1).timed_out and processes_with(seconds) == []
        )


@pytest.mark.guest
@pytest.mark.cgroup("memory", "pids", "cpuacct")
def test_limits_and_usage_are_each_calls_own(preload):
    with jailer.Pool(1, preload=preload, memory="256M", pids=16) as pool:
        assert pool.run_python(touch_memory(400)).status == "oom"
        assert pool.run_python(touch_memory(100), memory="64M").status == "oom"
        assert pool.run_python(spin(30), cpu_time=0.3).status == "cpu_time"
        assert out(pool.run_python(FORK_UNTIL_REFUSED)) == "15 EAGAIN"
        assert pool.run_python(touch_memory(100)).usage.peak_memory >> 20 in range(100, 130)


def test_a_calls_own_arguments(preload):
    code = "import os, sys; print(os.getcwd(), os.getenv('A'), input(), open('f').read(), file=sys.stderr); open('g', 'w')"
    with jailer.Pool(1, preload=preload, env={"A": "1"}) as pool:
        given = {"input": "in", "files": {"f": "file"}, "collect": ["g"]}
        for _ in range(2):
            result = pool.run_python(code, **given)
            assert (result.stderr, result.files) == ("/workspace 1 in file\n", {"g": b""})
        assert (
            out(pool.run_python(code, **given, cwd="/tmp", env={"A": "2"}, merge_stderr=True))
            == "/tmp 2 in file"
        )


def test_a_whole_sandbox_that_outlives_its_pool(preload):
    with jailer.Pool(1, preload=preload) as pool:
        box = pool.sandbox()
    with box:
        box.run("echo 'print(3)' >a.py")
        assert out(box.run_python("import a")) == "3" and box.run("sleep 9", timeout=0.1).timed_out
        assert out(box.run("ls -d /proc/[0-9]*")).count("/proc") <= 3


def test_every_jail_starts_from_the_snapshot(box, tmp_path, preload):
    box.write_file("a", "1")
    box.snapshot(tmp_path / "snapshot")
    with jailer.Pool(1, snapshot=tmp_path / "snapshot", preload=preload) as pool:
        code = "print(open('a').read()); open('a', 'w').write('2')"
        assert [out(pool.run_python(code)) for _ in range(3)] == ["1"] * 3


def test_a_call_with_a_workspace_has_its_changes(tmp_path, preload):
    with jailer.Pool(1, workspace=tmp_path, preload=preload) as pool:
        changes = pool.run_python("open('a', 'w')").changes
    changes.apply()
    assert os.listdir(tmp_path) == ["a"]


def test_only_jails_that_were_used_go_on_record(tmp_path):
    with jailer.Pool(3, audit=tmp_path / "audit") as pool:
        pool.run("true")
    assert len(os.listdir(tmp_path / "audit")) == 1


def test_map_is_ordered_lazy_and_bounded(tmp_path, capsys):
    drawn = []
    jobs = (
        drawn.append(n) or f"touch {n}; sleep 0.0{5 - n % 5}; echo {n} $(ls | wc -l); rm {n}"
        for n in itertools.count()
    )
    with jailer.Pool(2, workspace=tmp_path, workspace_mode="rw") as pool:
        results = pool.map(jobs, concurrency=3)
        assert drawn == []
        rows = [out(result).split() for result in itertools.islice(results, 15)]
        results.close()
        assert [int(number) for number, _ in rows] == list(range(15)) and len(drawn) <= 15 + 12
        assert max(int(running) for _, running in rows) in (2, 3)
        mixed = ["print(1)", {"code": "print(input())", "input": "2"}, {"command": ["echo", "3"]}]
        assert [out(result) for result in pool.map(mixed, python=True, progress=True)] == ["1", "2", "3"]
    assert "3/3" in capsys.readouterr().err


def test_leaving_a_map_early_ends_its_jobs():
    seconds = marker()
    with jailer.Pool(2) as pool:
        with pytest.raises(jailer.CommandError):
            list(pool.map(["sleep 0.2; false", *[["sleep", seconds]] * 5], concurrency=2, check=True))
        assert processes_with(seconds) == []


def test_the_async_pool(preload):
    async def main():
        async with jailer.AsyncPool(2, preload=preload) as pool, await pool.sandbox() as box:
            results = [await pool.run("echo 0"), await box.run("echo 1"), await pool.run_python("print(2)")]
            results += [
                result async for result in pool.map((f"print({n})" for n in range(3, 20)), python=True)
            ]
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(pool.run_python("while True: pass"), 0.2)
        return [int(out(result)) for result in results]

    assert asyncio.run(main()) == list(range(20))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"size": 0}, "size"),
        ({"preload": "numpy"}, "must be a list"),
        ({"preload": ["a; b"]}, "no module name"),
        ({"preload": ["no_such_module"]}, "No module named 'no_such_module'"),
        ({"read_only": ["/no/such"]}, "/no/such"),
    ],
)
def test_bad_input(options, words):
    with pytest.raises(jailer.PolicyError, match=words):
        jailer.Pool(**options)


def test_preloaded_modules_are_there_with_fresh_seeds():
    code = """
import sys; print("pandas" in sys.modules, hash("a"))
import numpy, random; print(random.random(), numpy.random.rand(), (numpy.ones((200, 200)) @ numpy.ones(200))[0])
"""
    with jailer.Pool(2, preload=["numpy.random", "pandas", "random"]) as pool:
        columns = zip(*(out(pool.run_python(code)).split() for _ in range(4)), strict=True)
        loaded, hashes, plain, from_numpy, product = map(set, columns)
    assert (loaded, len(hashes), len(plain), len(from_numpy), product) == ({"True"}, 1, 4, 4, {"200.0"})


def test_without_preload_nothing_is_shared():
    with jailer.Pool(2) as pool:
        assert len({out(pool.run_python("print(hash('a'))")) for _ in range(5)}) == 5


def test_the_fork_server_imports_nothing_that_a_jail_could_write(tmp_path):
    (tmp_path / "planted.py").touch()
    with pytest.raises(jailer.PolicyError, match="No module named 'planted'"):
        jailer.Pool(1, preload=["planted"], workspace=tmp_path, env={"PYTHONPATH": str(tmp_path)})
    with pytest.raises(jailer.PolicyError, match="must not be able to write"):
        jailer.Pool(1, preload=["json"], read_only=[jailer.Mount(tmp_path, "/code")], writable=[tmp_path])


@pytest.mark.guest
@pytest.mark.parametrize("victims", ["fork server", "all"])
def test_the_pool_recovers_when_its_processes_die(victims):
    with jailer.Pool(1, preload=["wave"]) as pool:
        for pid in children() & set(processes_with("wave")) | (jails() if victims == "all" else set()):
            signal.pidfd_send_signal(pidfd := os.pidfd_open(pid), signal.SIGKILL)
            assert select.select([pidfd], [], [], 60)[0]
            os.close(pidfd)
        assert [out(pool.run_python("import sys; print('wave' in sys.modules)")) for _ in range(3)] == [
            "True"
        ] * 3


def test_a_killed_caller_takes_its_fork_server_along():
    with caller("pool = jailer.Pool(2, preload=['colorsys']); print(flush=True); time.sleep(60)") as process:
        process.stdout.readline()
        assert processes_with("colorsys")
        process.kill()
    assert eventually(lambda: not processes_with("colorsys"))


def test_a_preloaded_interpreter_is_forked_once_for_each_job(tmp_path):
    (tmp_path / "counting.py").write_text(
        "import os\nforks = []\nos.register_at_fork(after_in_child=lambda: forks.append(1))"
    )
    options = {"read_only": [jailer.Mount(tmp_path, "/code")], "env": {"PYTHONPATH": "/code"}}
    with jailer.Pool(1, preload=["counting"], **options) as pool:
        assert {out(pool.run_python("import counting; print(counting.forks)")) for _ in range(4)} == {"[1]"}


def test_a_job_keeps_its_verdict_if_the_fork_server_dies():
    with jailer.Pool(1, preload=["sched"]) as pool, concurrent.futures.ThreadPoolExecutor(1) as thread:
        seconds = marker()
        job = thread.submit(
            pool.run_python, f"import subprocess; subprocess.run(['sleep', '{seconds}']); exit(7)"
        )
        (sleeper,) = eventually(lambda: processes_with(seconds))
        (server,) = children() & set(processes_with("sched"))
        os.kill(server, signal.SIGKILL)
        os.kill(sleeper, signal.SIGKILL)
        assert (job.result().status, job.result().exit_code) == ("exited", 7)


@pytest.mark.guest
@pytest.mark.cgroup("memory", "pids", "cpuacct")
def test_it_builds_for_one_use_and_still_serves_any_call(preload):
    def settle():
        assert eventually(lambda: len(pool._supply._ready) == 2)

    with jailer.Pool(2, preload=preload) as pool:
        for _ in range(3):
            pool.run_python("pass")
            settle()
        assert [ready.session.lasting for ready in pool._supply._ready] == [False, False]
        assert (pool.run(["true"]).usage.peak_memory or 0) < 2 << 20  # not charged for a waiting interpreter
        settle()
        with pool.sandbox() as box:
            box.run("sleep 50 >/dev/null 2>&1 & echo $! >/tmp/pid")
            assert box.run("sleep 50", timeout=0.1).timed_out and box.run("kill $(cat /tmp/pid)").ok


@pytest.mark.cgroup("memory")
def test_a_calls_files_do_not_count_in_its_own_memory_limit():
    with jailer.Pool(1) as pool:
        for _ in range(3):
            pool.run(["true"])
            result = pool.run(["wc", "-c", "big"], files={"big": b"x" * (32 << 20)}, memory="16M")
            assert out(result) == f"{32 << 20} big" and result.usage.peak_memory < 8 << 20
