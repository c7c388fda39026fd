"""The one listener to which a sandbox reports. It writes the record and feeds the hooks."""

from __future__ import annotations

import _thread
import os
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from .._base.errors import JailerError, PolicyError, SetupError
from .._policy.policy import Policy
from .folder import prepare_folder
from .masks import Mask, telling_values
from .record import VERSION, Chain, RecordFile, encode, encode_masked
from .traffic import Traffic
from .transcript import Transcript

if TYPE_CHECKING:
    from .._egress.decision import Decision
    from .._workspace.changes import Changes
    from .delivery import Delivery

MAX_DENIALS = 1000  # listed between the ends of two commands
_INFO = 20
_CO_COROUTINE = 0x80


class Recorder:
    """Safe to call from any thread.

    `started`, `command` and `action` raise SetupError if the record cannot be written. The other methods
    tell `on_failure`, once. Make the Recorder before the workspace is surveyed: `hide` covers only what
    exists then, and the audit folder is created here.
    """

    def __init__(
        self,
        policy: Policy,
        *,
        on_event: Callable[[dict[str, Any]], None] | None,
        secret_values: Callable[[], frozenset[str]],
        on_failure: Callable[[JailerError], None],
    ) -> None:
        self._policy, self._secret_values, self._on_failure = policy, secret_values, on_failure
        self._delivery = _delivery(on_event)
        self._folder = None if policy.audit is None else prepare_folder(policy, policy.audit)
        self._lock = _thread.allocate_lock()
        self._pid = os.getpid()
        self._chain: Chain | None = None
        self._file: RecordFile | None = None
        self._early: list[tuple[str, bytes]] = []  # events from before the start
        self._failure: str | None = None
        self._told = self._ended = False
        self._secrets: frozenset[str] = frozenset()
        self._variables: frozenset[str] = frozenset()
        self._mask = Mask()
        self._commands = self._denials = 0
        self._running: dict[int, dict[str, Transcript]] = {}
        self._traffic: Traffic | None = None

    def started(
        self, id: str, enforced: Mapping[str, str], *, workspace_mode: str | None, image_digest: str | None
    ) -> None:
        with self._lock:
            if self._ended:
                return
            self._note_variables(self._policy.env)
            try:
                self._file = None if self._folder is None else RecordFile(self._folder, id)
            except OSError as error:
                self._failure = f"create a record in the audit folder {self._folder}: {error.strerror}"
                raise SetupError(self._failure) from error
            self._chain = Chain(id)
            self._emit(
                "start",
                version=VERSION,
                uid=os.getuid(),
                pid=self._pid,
                policy=self._policy.to_dict(),
                enforced=enforced,
                workspace_mode=workspace_mode,
                image_digest=image_digest,
            )
            while self._early:
                self._append(*self._early.pop(0))
            self._raise_failure()
            if self._delivery:
                self._delivery.start()

    def command(
        self,
        command: list[str] | str,
        *,
        kind: str,
        cwd: str,
        env: Mapping[str, str],
        limits: Mapping[str, object],
        user: str | None = None,
    ) -> int:
        with self._lock:
            self._commands += 1
            number = self._commands
            if not self._ended:
                self._note_variables(env)
                fields = {"kind": kind, "command": command, "cwd": cwd, "env": env, "limits": limits}
                self._emit_or_raise("command", number=number, **fields, **({"user": user} if user else {}))
                self._running[number] = {}
        return number

    def output(self, number: int, stream: str, data: bytes) -> None:
        with self._lock:
            if data and (streams := self._running.get(number)) is not None:
                if stream not in streams:
                    streams[stream] = Transcript()
                if text := streams[stream].add(data, self._current_mask()):
                    self._append("output", encode({"number": number, "stream": stream, "text": text}))
        self._tell_failure()

    def denial(self, number: int | None, kind: str, target: str, hint: str) -> None:
        with self._lock:
            self._denials += 1
            if self._denials <= MAX_DENIALS:
                self._emit("denial", number=number, kind=kind, target=target, hint=hint)
        self._tell_failure()

    def network(self, decision: Decision) -> None:
        with self._lock:
            self._traffic = self._traffic or Traffic()
            if self._traffic.admits(decision):
                self._emit("network", **decision._asdict())
        self._tell_failure()

    def finished(
        self,
        number: int,
        *,
        status: str,
        exit_code: int,
        seconds: float,
        cpu_seconds: float | None,
        peak_memory: int | None,
    ) -> None:
        with self._lock:
            output = self._finish_output(number)
            self._count_omitted()
            self._check_file()
            fields = {"number": number, "status": status, "exit_code": exit_code, "seconds": seconds}
            fields |= {"cpu_seconds": cpu_seconds, "peak_memory": peak_memory, "output": output}
            self._append("finished", encode(fields))
        self._tell_failure()

    def action(self, name: str, /, **details: object) -> None:
        with self._lock:
            if not self._ended:
                self._emit_or_raise("action", name=name, details=details)

    def ended(self, reason: str, changes: Changes | None) -> None:
        """It may be begun again from any point."""
        if os.getpid() != self._pid:  # a forked child must not end its parent's record
            return
        if not self._ended:
            self._write_end(reason, changes)
        with self._lock:
            self._ended = True
            self._close_file()
        if self._delivery:
            self._delivery.close()
        self._tell_failure()

    def _write_end(self, reason: str, changes: Changes | None) -> None:
        leaked: set[str] = set()
        described = None
        if changes:
            from .changes import describe

            with self._lock:
                mask = self._current_mask()
            described = describe(changes, mask, leaked)  # slow, so without the lock
        with self._lock:
            if self._ended:
                return
            unfinished = [{"number": n, "output": self._finish_output(n)} for n in list(self._running)]
            self._count_omitted()
            if described:
                self._emit("changes", **described)
                self._emit_leaks(None, "diff", leaked)
            self._emit("end", reason=reason, commands=self._commands, unfinished=unfinished)

    def _tell_failure(self) -> None:
        """Called without the lock, because on_failure ends the sandbox, which reports back here."""
        if self._failure is not None:
            with self._lock:
                told, self._told = self._told, True
            if not told:
                self._on_failure(SetupError(self._failure))

    # The rest is called with the lock held.

    def _emit(self, event: str, /, **fields: object) -> None:
        self._append(event, encode_masked(fields, self._current_mask()))

    def _emit_or_raise(self, event: str, /, **fields: object) -> None:
        self._check_file()
        self._raise_failure()
        self._emit(event, **fields)
        self._raise_failure()

    def _append(self, event: str, fields: bytes) -> None:
        if self._ended:
            return
        if self._chain is None:
            self._early.append((event, fields))
            return
        try:
            line = self._chain.line(event, fields)
            self._write(self._chain)
        except BaseException:  # with a line missing, the record would read as altered
            self._write(self._chain)
            raise
        if self._delivery:
            self._delivery.put(line, always=event == "end")

    def _write(self, chain: Chain) -> None:
        if self._file:
            try:
                self._file.write(chain.last_line, end=chain.size)
            except OSError as error:
                self._close_file(error)
        self._ended = chain.last_event == "end"

    def _check_file(self) -> None:
        if self._file:
            try:
                self._file.check_exists()
            except OSError as error:
                self._close_file(error)

    def _close_file(self, error: OSError | None = None) -> None:
        """Nothing is written after an `error`, so the record reads as unfinished and not as altered."""
        file, self._file = self._file, None
        if file:
            try:
                file.close()
            except OSError as late:  # NFS reports a failed write as late as this
                error = error or late
            if error:
                self._failure = f"write the audit record {file.path}: {error.strerror}"

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise SetupError(self._failure)

    def _note_variables(self, env: Mapping[str, str]) -> None:
        if values := telling_values(env):
            self._variables |= values - {env.get(name) for name in self._policy.secrets}  # placeholders

    def _current_mask(self) -> Mask:
        self._secrets = self._secret_values() or self._secrets  # they may be forgotten before the end
        if self._mask.sources != (self._secrets, self._variables):
            self._mask = Mask(self._secrets, self._variables)
        return self._mask

    def _finish_output(self, number: int) -> dict[str, object]:
        summaries: dict[str, object] = {}
        for stream, transcript in self._running.pop(number, {}).items():
            omitted, text = transcript.finish(self._current_mask())
            if text:
                gap = {"omitted": omitted} if omitted else {}
                self._append("output", encode({"number": number, "stream": stream, **gap, "text": text}))
            self._emit_leaks(number, stream, transcript.leaked)
            summaries[stream] = transcript.summary()
        return summaries

    def _emit_leaks(self, number: int | None, where: str, kinds: set[str]) -> None:
        for kind in sorted(kinds):
            self._append("leak", encode({"number": number, "kind": kind, "where": where}))

    def _count_omitted(self) -> None:
        network = self._traffic.omitted() if self._traffic else []
        denials = max(0, self._denials - MAX_DENIALS)
        self._traffic, self._denials = None, 0
        if network or denials:
            self._emit("omitted", network=network, denials=denials)


def _delivery(on_event: Callable[[dict[str, Any]], None] | None) -> Delivery | None:
    if on_event is None:
        logging = sys.modules.get("logging")  # slow to import, and if nobody did then nobody listens
        if logging is None or not logging.getLogger("jailer").isEnabledFor(_INFO):
            return None
    elif not callable(on_event):
        raise PolicyError(f"on_event must be a function of one event, not a {type(on_event).__name__}")
    elif getattr(getattr(on_event, "__code__", None), "co_flags", 0) & _CO_COROUTINE:
        raise PolicyError(
            "on_event is called on a thread of its own, so it cannot be async: "
            "hand its event to your loop with loop.call_soon_threadsafe"
        )
    from .delivery import Delivery

    return Delivery(on_event)
