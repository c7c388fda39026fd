"""Errors, units and other small things that every part of jailer uses. Nothing here imports another part."""
