name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

defaults:
  run:
    shell: bash

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, windows-2022, macos-15]
    runs-on: ${{ matrix.system }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup default 1.95.0
      # Software Vulkan comes through it.
      - if: runner.os == 'Linux'
        uses: mamba-org/setup-micromamba@v2
      - run: scripts/test

  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          # The oldest system, as a program needs the C library that it was built with or a newer one.
          - system: ubuntu-22.04
          # So that users need not install Microsoft's C runtime.
          - system: windows-2022
            flags: -C target-feature=+crt-static
          - system: macos-15
          - system: macos-15-intel
    runs-on: ${{ matrix.system }}
    env:
      RUSTFLAGS: ${{ matrix.flags }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: rustup default 1.95.0
      - run: pip install wheel==0.48.0 "auditwheel==6.8.2; sys_platform == 'linux'"
      - run: python scripts/release.py --wheel
      - run: python tests/systems/smoke.py "$(find dist -name '*.zip' -o -name '*.tar.gz')"
      - run: python tests/systems/install_wheel.py dist/*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.system }}
          path: dist

  publish:
    if: github.ref_type == 'tag'
    needs: [test, build]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
