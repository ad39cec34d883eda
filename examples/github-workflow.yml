# Copy this to .github/workflows/gradients.yml, and put your tests' folder in the place of tests/.
name: gradients

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read
  actions: read # to fetch the main branch's report

jobs:
  shard:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install
        run: pip install -r requirements.txt # which lists gradcheck
      - name: Check
        run: gradcheck run tests/ --quiet --shard ${{ matrix.shard }}/2 --report shards/${{ matrix.shard }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: shard-${{ matrix.shard }}
          path: shards/

  report:
    needs: shard
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install
        run: pip install -r requirements.txt
      - uses: actions/download-artifact@v4
        with:
          pattern: shard-*
          path: shards/
          merge-multiple: true
      - name: Merge
        run: |
          gradcheck report shards/*/report.json --out merged
          cat merged/report.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        with:
          name: gradcheck-report
          path: merged/
      - name: Fetch the main branch's report
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          run=$(gh run list --workflow "$GITHUB_WORKFLOW" --branch main --event push --status success --limit 1 --json databaseId --jq '.[].databaseId')
          if [ -n "$run" ]; then
            gh run download "$run" --name gradcheck-report --dir baseline
          else
            cp -r merged baseline # the first run has only itself to go by, and must be complete
          fi
      - name: Compare
        run: gradcheck diff baseline/report.json merged/report.json
      - name: Require every shard to have passed
        run: test "${{ needs.shard.result }}" = success
