"""jailer image build"""

import io

from dockerfile.building import Built

from jailer._cli import main


def test_dockers_flags_and_the_progress(on_base, capsys, monkeypatch, tmp_path):
    text = 'FROM base AS one\nARG A B\nRUN printf "$A $B $C\\n\\033[1m\\033]0;x"\nFROM scratch'
    (tmp_path / "Other").write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("B", "b")
    words = (
        "image build -t first -t second:1 -f Other --target one --build-arg A=a --build-arg B -e C=c context"
    )
    assert main([*words.split(), "--no-cache"]) == 0
    out, err = capsys.readouterr()
    assert out.strip() == Built("first").digest == Built("second:1").digest
    assert err.startswith("[1/1] RUN printf") and err.endswith("\n| a b c\n| \\x1b]0;x\n")
    assert main(words.split()) == 0
    assert capsys.readouterr().err.endswith(" (cached)\n")
    assert main([*words.split(), "-q"]) == 0
    assert capsys.readouterr() == (out, "")


def test_failures(on_base, capsys, monkeypatch):
    def build(text, *flags):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        assert main(["image", "build", "-t", "failed", "-f", "-", *flags, str(on_base.path)]) == 1
        out, err = capsys.readouterr()
        assert out == ""
        return err.splitlines()

    failing = "FROM base\nRUN printf o''ut; exit 3"
    _, output, error = build(failing)
    assert output == "| out" and error.startswith("jailer: Dockerfile, line 2, step 1 of 1") and "3" in error
    assert build(failing, "--quiet")[-1] == "jailer: out"
    assert [line[:27] for line in build("FROM base\nRUN --device=a x\nCOPY a")] == [
        "jailer: Dockerfile, line 2:",
        "jailer: Dockerfile, line 3:",
    ]
    assert "image does not apply to a build" in build(failing, "--image", "base")[0]
