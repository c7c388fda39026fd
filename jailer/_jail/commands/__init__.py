"""Runs commands in a jail that has been built."""
