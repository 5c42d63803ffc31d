# Builds, tests and publishes a release when a tag such as v0.1.0 is pushed. Started by hand, it
# publishes nothing.
name: Release

on:
  push:
    tags: ["v[0-9]*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # A published file can never be replaced.
      - name: Check that the tag is the version, and that the changelog has it
        if: github.event_name == 'push'
        run: |
          version="${GITHUB_REF_NAME#v}"
          grep --fixed-strings --line-regexp "version = \"$version\"" Cargo.toml
          grep --max-count 1 '^## ' CHANGELOG.md | grep --fixed-strings --word-regexp "$version"
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
          init-shell: none
      - name: Install the other processor's tools
        run: |
          echo "$RUNNER_TEMP/bin" >> "$GITHUB_PATH"
          rustup target add aarch64-unknown-linux-gnu
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends qemu-user
      - name: Let the test enter its old userland without root
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make test-dist
      - uses: actions/upload-artifact@v4
        with:
          name: release
          path: dist/release/
          if-no-files-found: error

  # Emulation can only start the binary, so each wheel also runs a learner on its own processor.
  try:
    needs: build
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.10"
      - uses: actions/download-artifact@v4
        with:
          name: release
          path: dist/release
      - run: python -m pip install dist/release/*_"$(uname -m)".whl
      - run: python tests/dist/a_learner.py
      - run: gpud doctor --report

  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          # The upgrade tests build the last release from the history.
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for torch and three builds
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - name: Let tests make namespaces without root
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run

  # The package index must list this workflow and its environment as a trusted publisher.
  publish:
    if: github.event_name == 'push'
    needs: [try, test]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: release
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
