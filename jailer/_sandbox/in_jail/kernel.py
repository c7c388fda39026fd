"""An interpreter that keeps its variables: it reads cells from stdin, and answers as ../replies.py expects.

This runs in the jail, under whichever Python the jail has (3.8 or later), and imports nothing of jailer.
"""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import io
import itertools
import linecache
import marshal
import os
import signal
import struct
import sys
import time
import traceback
from typing import Any

REPLY_FD = 9
HEADER, MAGIC = struct.Struct("<4sIB?fIII"), b"\xffjlr"
LONGEST_VALUE = 1 << 20
MOST_IMAGES, MOST_IMAGE_BYTES = 10_000, 32 << 20

images: list[bytes] = []
cell_runs = False


def interrupt(*_: object) -> None:
    if cell_runs:  # between cells, a late interrupt has no one to stop
        raise KeyboardInterrupt


def keep_figures(*_: object, **__: object) -> None:
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot is None:
        return
    try:
        for number in pyplot.get_fignums():
            png = io.BytesIO()
            pyplot.figure(number).savefig(png, format="png", bbox_inches="tight")
            if len(images) >= MOST_IMAGES or sum(map(len, images)) + png.tell() > MOST_IMAGE_BYTES:
                print(
                    "a figure was left out: the images of one call are too many or too large", file=sys.stderr
                )
            else:
                images.append(png.getvalue())
    finally:
        pyplot.close("all")


class ShowFinder:
    """Makes `pyplot.show()` keep the figures and start anew, as in a notebook."""

    def find_spec(self, name: str, *_: object) -> Any:
        if name != "matplotlib.pyplot":
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        load = spec.loader.exec_module

        def load_and_replace(module: Any) -> None:
            load(module)
            module.show = keep_figures

        spec.loader.exec_module = load_and_replace
        return spec


def evaluate(source: str, name: str, namespace: dict[str, Any]) -> str | None:
    linecache.cache[name] = (len(source), None, source.splitlines(True), name)
    tree: Any = compile(source, name, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, name, "exec", dont_inherit=True), namespace)
    value = last and eval(compile(ast.Expression(last.value), name, "eval", dont_inherit=True), namespace)
    if value is None:
        return None
    namespace["_"] = value
    return repr(value)[:LONGEST_VALUE]


def exit_code_of(error: BaseException) -> int:
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return (error.code or 0) & 0xFF
        print(error.code, file=sys.stderr)
        return 1
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)
    return 1


def run_cell(source: str, name: str, namespace: dict[str, Any]) -> tuple[int, str | None]:
    global cell_runs
    value, code = None, 0
    images.clear()
    try:
        try:
            cell_runs = True
            try:
                value = evaluate(source, name, namespace)
            finally:
                keep_figures()
        finally:
            cell_runs = False
    except BaseException as error:
        code = exit_code_of(error)
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    return code, value


def answer(number: int, code: int, value: str | None, seconds: float) -> list[bytes]:
    text, lengths = (value or "").encode("utf-8", "replace"), [len(png) for png in images]
    header = HEADER.pack(
        MAGIC, number, code, value is not None, seconds, len(text), len(images), sum(lengths)
    )
    return [header, struct.pack(f"<{len(images)}I", *lengths), text, *images]


def serve() -> None:
    cells, replies, own_pid = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(REPLY_FD), "wb"), os.getpid()
    os.close(REPLY_FD)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    signal.signal(signal.SIGINT, interrupt)
    sys.meta_path.insert(0, ShowFinder())
    sys.argv[:] = [""]
    sys.path[0] = ""
    sys.modules["_jailer_kernel"] = sys.modules["__main__"]
    main = sys.modules["__main__"] = type(sys)("__main__")

    now = time.monotonic  # a cell may replace it in its module
    reply = answer(0, 0, None, 0)  # the first says "ready"
    for number in itertools.count(1):
        replies.writelines(reply)
        replies.flush()
        size = int.from_bytes(cells.read(8), "little")
        if not size:
            return
        source = marshal.loads(cells.read(size))
        importlib.invalidate_caches()  # files may have been written, or packages installed
        began = now()
        code, value = run_cell(source, f"<cell {number}>", vars(main))
        reply = answer(number, code, value, now() - began)
        if os.getpid() != own_pid:  # the cell forked
            os._exit(0)


if __name__ == "__main__":
    serve()
