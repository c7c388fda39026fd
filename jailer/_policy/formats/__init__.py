"""Reads the files and flags that people write: TOML, JSON, `docker run` flags and dev containers."""
