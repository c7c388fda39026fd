"""The fork server, a Python that imports modules once and is then forked into jails."""
