"""Lets errors that version 0.1.0 pickled be loaded, since they name this module."""

from .._base.errors import *  # noqa: F403
