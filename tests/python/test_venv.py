"""How the jail's venv stands to the caller's packages."""

from python.rig import PACKAGES, as_caller, make_venv, put, wheel

HOOK = """
import importlib.util, sys
class Hook:
    def find_spec(name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, {path!r}) if name == {name!r} else None
sys.meta_path.insert({at}, Hook)
"""


def test_an_isolated_build_sees_none_of_the_callers_packages(tmp_path):
    venv = make_venv(tmp_path / "venv")
    hook = HOOK.format(name="hooked", path=f"{venv}/{PACKAGES}/plain.py", at=0)
    files = {"backend.py": "raise SystemExit('the wrong backend')", "plain.py": "", "hook.py": hook}
    put(venv / PACKAGES, files | {"hook.pth": "import hook"})
    backend = """from importlib.util import find_spec
raise SystemExit(f"sees {[name for name in ('plain', 'hooked') if find_spec(name)]}")"""
    wheel(tmp_path / "project", "backend", "9", {"backend.py": backend})
    settings = '[build-system]\nrequires = ["backend>=9"]\nbuild-backend = "backend"\n'
    put(tmp_path, {"project/pyproject.toml": settings})
    command = "python -c 'import plain, hooked' && pip install --no-index --find-links . ."
    code = f"tell(jailer.run({command!r}, workspace='{tmp_path}/project', venv=True, merge_stderr=True))"
    assert "sees []" in as_caller(venv / "bin/python", code)[0]


def test_what_is_installed_in_the_venv_wins(tmp_path):
    venv, names = (
        make_venv(tmp_path / "venv"),
        ["plain", "by_path", "by_hook", "against_hook", "against_first"],
    )
    theirs = {f"{name}.py": "print('caller')" for name in [*names, "only", "first/against_first", "space/b"]}
    theirs["hook.py"] = HOOK.format(name="against_hook", path=f"{venv}/{PACKAGES}/plain.py", at=0)
    theirs["hook.pth"] = f"import hook, sys; sys.path.insert(0, '{venv}/{PACKAGES}/first')"
    put(venv / PACKAGES, theirs)
    own = {f"{name}.py": "print('own')" for name in ("plain", "against_hook", "against_first", "space/a")}
    own |= {"src/by_path.py": "print('own')", "project.pth": "src", "editable.pth": "import own_hook"}
    own["own_hook.py"] = HOOK.format(name="by_hook", path=f"/venv/{PACKAGES}/plain.py", at=99)
    files = {f"/venv/{PACKAGES}/{name}": text for name, text in own.items()}
    script = f"import {', '.join(names)}, space.a, space.b, only"
    code = f"tell(jailer.run_python({script!r}, venv=True, files={files!r}))"
    assert as_caller(venv / "bin/python", code)[0].split() == ["own"] * 6 + ["caller"] * 2


def test_a_python_with_no_ensurepip_lends_its_pip_or_says_that_it_has_none(tmp_path):
    venv = make_venv(tmp_path / "venv")
    code = """
        import jailer._sandbox.venv
        jailer._sandbox.venv._pip_wheel = lambda: None
        for with_packages in (True, False):
            result = jailer.run("pip", venv=True, caller_packages=with_packages)
            tell(result.exit_code, result.stderr)
            sys.path.insert(0, sys.prefix + "/lent")
    """
    put(venv, {"lent/pip/__init__.py": "", "lent/pip/_internal/cli/main.py": "def main(): return 'lent'"})
    missing_code, missing, *lent = as_caller(venv / "bin/python", code)
    assert missing_code == 127 and "neither pip nor ensurepip" in missing and "Traceback" not in missing
    assert lent == [1, "lent\n"]
