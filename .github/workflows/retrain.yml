# Needs a self-hosted runner with a Tenstorrent card, its driver, tt-smi and SFPI, labelled with its board.
name: Retrain on a card

on:
  workflow_dispatch:
    inputs:
      board:
        description: The runner's board
        type: choice
        options: [n150, n300, t3k, galaxy, p100, p150, p300]

permissions:
  contents: read

concurrency:
  group: card-${{ inputs.board }}

jobs:
  retrain:
    runs-on: [self-hosted, "${{ inputs.board }}"]
    timeout-minutes: 1440
    env:
      BOARD: ${{ inputs.board }}
    steps:
      - uses: actions/checkout@v4
        with:
          clean: false # keeps build/retrain, so that a run that was cut short resumes
      - run: make card-check
      - run: make retrain
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: mmtune-${{ inputs.board }}
          path: |
            artifacts/
            build/card-check/report.md
            build/retrain/data/
