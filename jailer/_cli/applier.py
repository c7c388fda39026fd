"""What `jailer run --apply` does with a command's changes: it applies them, or else saves them."""

from __future__ import annotations

import os
import tempfile
import warnings

from .._base.errors import JailerError
from .._policy.policy import Policy
from .._workspace import recovery
from .._workspace.changes import Changes
from .messages import encoded, say


class Applier:
    """It prints nothing before `report`, because the terminal may be gone, or its reader stuck."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._messages: list[str] = []
        self.applied = False
        self.saved: str | None = None
        self.error: JailerError | None = None

    def apply(self, changes: Changes) -> None:
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                changes.apply()
        except (JailerError, OSError) as error:
            self.save(changes)
            self.error = JailerError(f"{error}{self._save_patch(changes)}")
        else:
            self.applied = True
            self._messages += [f"warning: {warning.message}" for warning in caught]
            if changes._findings.reasons:  # history was held back, and may pass later, as once git is there
                self.save(changes)

    def save(self, changes: Changes) -> None:
        try:
            self.saved = recovery.save(changes, self._policy)
        except JailerError as error:
            self._messages.append(str(error))
        else:
            self._messages += recovery.directions(self.saved, self._policy)

    def report(self) -> None:
        for message in self._messages:
            say(message)

    def _save_patch(self, changes: Changes) -> str:
        """The words that name the patch. Scripts look for them at the end of the error."""
        path = None
        try:
            fd, path = tempfile.mkstemp(prefix="jailer-", suffix=".patch")
            with open(fd, "wb") as file:
                file.writelines(map(encoded, changes._patch()))
        except (JailerError, OSError) as error:
            if path:
                os.unlink(path)
            self._messages.append(f"no patch could be written: {error}")
            return ""
        return f". The changes are saved in {path}"
