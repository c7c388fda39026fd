"""A long run of mixed calls, with callers and launchers killed at random. See __main__.py."""
