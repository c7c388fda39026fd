"""The Linux jail. The API uses it through `jail.py`, and the two exchange the frozen values of `spec.py`."""
