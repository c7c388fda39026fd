"""The processes that wait in a jail for a command to run."""
