"""What an installed jailer must be able to do. `install` runs it outside the checkout."""

import importlib.resources
import json
import pathlib
import sys
import tempfile

import jailer

assert jailer.__file__.startswith(sys.prefix), jailer.__file__
assert importlib.resources.files("jailer").joinpath("py.typed").is_file()
assert jailer.run(["python3", "-c", "print(6 * 7)"]).stdout == "42\n"
assert jailer.run("true", policy="strict", allow_weaker=["memory", "pids", "cpus"]).ok

with tempfile.TemporaryDirectory() as folder:
    profile = pathlib.Path(folder, "profile.json")
    profile.write_text(json.dumps({"defaultAction": "SCMP_ACT_ALLOW"}))
    with jailer.Sandbox(workspace=folder, hide=["*.json"], seccomp=profile, venv=True) as box:
        assert box.python().run("open('a', 'w').write('abc')").value == "3"
        assert box.changes().added == ["a"] and box.run("pip --version").ok

with jailer.Pool(1, preload=["json"], allow_hosts=["a.test"]) as pool:
    result = pool.run_python("import sys; print('json' in sys.modules); 1 / 0")
    assert result.stdout == "True\n" and result.stderr.count("File") == 1, result
