"""Compiles a seccomp profile to the filter that the kernel loads."""
