"""What the errors say, and that they survive the trip out of a worker process."""

import pickle
from types import SimpleNamespace

from jailer._base.errors import CommandError, ConflictError, JailerError, PolicyError


def test_a_policy_error_is_also_a_value_error():
    assert issubclass(PolicyError, ValueError)
    assert issubclass(PolicyError, JailerError)


def test_a_conflict_names_the_first_paths_and_keeps_all():
    error = pickle.loads(pickle.dumps(ConflictError(f"f{n}" for n in range(12))))
    assert len(error.paths) == 12
    assert str(error).endswith("'f9' and 2 more")


def test_a_command_error_shows_the_end_of_stderr():
    def message(stderr):
        return str(CommandError(SimpleNamespace(stderr=stderr, explain=lambda: "It failed.")))

    assert message("") == "It failed."
    assert message(b"bad \xff\n") == "It failed.\nstderr:\nbad \ufffd"
    assert message("a" * 5000 + "b" * 2000) == "It failed.\nThe end of stderr:\n" + "b" * 2000
