name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    # .ci/run needs root and Debian 12's packages, so it runs in a container. Jails need namespaces and a
    # cgroup that can have children, and id-mapped mounts need temporary folders that are not on an overlay.
    container:
      image: debian:12
      options: --privileged --cgroupns=host --init --volume /tmp --volume /var/tmp
    env:
      LANG: C.UTF-8
    steps:
      - name: Install what the checkout and tests/run start from
        run: |
          apt-get update -qq
          apt-get install -qq -y --no-install-recommends bzip2 ca-certificates git python3
          git config --system --add safe.directory '*'
      - name: Let ordinary users have user namespaces on this runner
        run: echo 0 >/proc/sys/kernel/apparmor_restrict_unprivileged_userns
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # pip installs from a clone of this checkout
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/run
