"""run, Sandbox, Process, Pool and Result: what callers hold."""
