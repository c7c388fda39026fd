"""A caller that runs out of descriptors gets a clear error, loses nothing, and keeps its sandbox."""

import concurrent.futures
import contextlib
import os
import resource

import jailer


@contextlib.contextmanager
def only(spare):
    limits, fillers = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + 50, limits[1]))
    try:
        with contextlib.suppress(OSError):
            while True:
                fillers.append(os.open("/dev/null", os.O_RDONLY))
        for _ in range(spare):
            os.close(fillers.pop())
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for fd in fillers:
            assert os.readlink(f"/proc/self/fd/{fd}") == "/dev/null"  # so jailer has not closed it
            os.close(fd)


def succeeds(call):
    try:
        call()
    except (jailer.SetupError, OSError) as error:
        assert "too many open files" in str(error).lower()
        return False
    return True


def test_a_sandbox_lives_on(box):
    def spawn():
        with box.spawn("sleep 50", tty=True):
            pass

    server = box.spawn(["sleep", "1000"])
    calls = [
        lambda: box.run("cat", input="a"),
        lambda: box.run("sleep 50", timeout=0.04),
        spawn,
        lambda: box.write_file("a", "b"),
        lambda: box.read_file("a"),
    ]
    assert all(map(succeeds, calls))
    outcomes = set()
    for spare in range(14):
        for call in calls:
            with only(spare):
                outcomes.add(succeeds(call))
            assert box.run("true").ok and server.poll() is None
    assert outcomes == {True, False}


def test_threads_that_take_descriptors_from_one_another():
    def call():
        assert jailer.run("cat", input="a", timeout=20).stdout == "a"

    call(), call()
    with concurrent.futures.ThreadPoolExecutor(6) as threads, only(24):
        outcomes = set(threads.map(succeeds, [call] * 200))
    assert outcomes == {True, False}
