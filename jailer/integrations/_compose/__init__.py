"""Compose files, as jails. `project.py` reads one, `images.py` gets its images, and `running.py` starts it.

The file is trusted no more than the code beside it: it can narrow the caller's policy, and never widen it.
"""
