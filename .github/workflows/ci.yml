name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    # .ci/run installs Debian's Chromium, as root.
    container: python:3.11-bookworm
    timeout-minutes: 45
    env:
      # The weekly run shows when a release of torch has moved something that torchverdict relies on.
      TORCH_VERSION: ${{ github.event_name == 'schedule' && 'newest' || '' }}
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run
