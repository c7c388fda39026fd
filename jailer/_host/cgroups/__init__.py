"""Finds, makes, reads and removes a jail's cgroups."""
