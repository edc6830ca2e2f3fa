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
      - run: rm -rf build/before build/retrain/diff.txt && cp -r artifacts build/before
      - run: make retrain
      - name: List the picks that changed
        if: always() # a drifted rule fails `make retrain` after the artifact is replaced
        run: |
          for new in artifacts/matmul-*.mmtune; do
            old="build/before/${new##*/}"
            if [ ! -f "$old" ] || cmp -s "$old" "$new"; then continue; fi
            for spec in llm-decode llm-prefill attention diffusion vision; do
              echo "== $spec"
              .venv/bin/mmtune diff "$old" "$new" --spec "$spec" --board "$BOARD"
            done >>build/retrain/diff.txt
          done
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: mmtune-${{ inputs.board }}
          path: |
            artifacts/
            build/card-check/report.md
            build/retrain/data/
            build/retrain/diff.txt
