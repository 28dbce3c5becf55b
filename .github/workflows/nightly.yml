# The suites on Monarch, torchft and TorchTitan, on a self-hosted MI300 runner. Never run on AMD hardware.
name: nightly

on:
  schedule:
    - cron: "17 1 * * *"
  workflow_dispatch:
    inputs:
      tests:
        description: Which tests, as for pytest -k
        default: ""

permissions:
  contents: read
  checks: write

concurrency:
  group: nightly

jobs:
  suites:
    runs-on: [self-hosted, linux, mi300]
    # Longer than all its steps together, so that the last ones always run.
    timeout-minutes: 840
    env:
      # The controller needs no GPU build of torch: the job runs in the image.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v5
        timeout-minutes: 10

      - name: Install trainquake, and build the image
        timeout-minutes: 120
        run: |
          make .venv/installed
          docker build --tag trainquake-rocm --file containers/rocm.Dockerfile containers

      - name: Remove what an earlier night left
        timeout-minutes: 10
        run: .venv/bin/trainquake cleanup

      - name: Try the cluster with a short job
        timeout-minutes: 30
        # This shell fails the step if any part of the pipe fails.
        shell: bash
        run: |
          mkdir -p reports
          .venv/bin/trainquake doctor --cluster containers/profiles/mi300-docker.toml | tee reports/doctor.txt

      # GitHub gives a step at most 360 minutes, and a cluster whose jobs start slowly needs more: see
      # docs/nightly.md. So one pytest runs in the background, and two steps follow it in turn.
      - name: Start the suites
        timeout-minutes: 5
        env:
          TESTS: ${{ inputs.tests }}
        run: >-
          python3 .github/long_command.py start
          .venv/bin/pytest suites/ -k "$TESTS" --chaos-cluster containers/profiles/mi300-docker.toml
          -n 2 --maxschedchunk 1 --chaos-max-dead-jobs 3

      - name: Follow the suites (1 of 2)
        timeout-minutes: 275
        run: python3 .github/long_command.py wait 270

      - name: Follow the suites (2 of 2)
        timeout-minutes: 275
        run: python3 .github/long_command.py wait 270

      - name: Stop the suites if they are still running
        if: always()
        # A cancelled job has 5 minutes for all its remaining steps.
        timeout-minutes: 5
        run: python3 .github/long_command.py stop 2

      - name: Clean up
        if: always()
        timeout-minutes: 10
        run: .venv/bin/trainquake cleanup

      - name: Write the job's summary
        if: always()
        timeout-minutes: 5
        run: |
          if [ -f reports/latest/summary.md ]; then
            cat reports/latest/summary.md
          else
            echo "**No verdict:** pytest did not get as far as its reports."
            if [ -f reports/doctor.txt ]; then echo && sed 's/^/    /' reports/doctor.txt; fi
          fi >> "$GITHUB_STEP_SUMMARY"

      - name: Publish JUnit
        if: always()
        timeout-minutes: 10
        uses: mikepenz/action-junit-report@v5
        with:
          report_paths: reports/pytest-*/junit.xml
          require_tests: true

      # A job's own files may hold its secrets, so only the files that trainquake wrote are uploaded.
      - name: Gather the reports
        if: always()
        timeout-minutes: 10
        run: |
          .venv/bin/trainquake export reports --out upload
          if [ -f reports/doctor.txt ]; then cp reports/doctor.txt upload/; fi

      # The nights are kept on the runner, outside the checkout. The upload has a copy to restore them from.
      - name: Compare with the earlier nights
        if: always()
        timeout-minutes: 10
        env:
          TESTS: ${{ inputs.tests }}
        run: |
          trends="${TRENDS:-$HOME/trainquake-trends}"
          if [ -n "$TESTS" ] || [ ! -f reports/latest/invocation.json ]; then
            echo "**No trends:** only a night that starts all the tests counts." >> "$GITHUB_STEP_SUMMARY"
            exit 0
          fi
          status=0
          .venv/bin/trainquake compare reports/latest --out "$trends" --confirm --acceptances .github/accepted.toml || status=$?
          if [ "$status" -le 1 ]; then
            cat "$trends/summary.md" >> "$GITHUB_STEP_SUMMARY"
            mkdir -p upload && cp -r "$trends" upload/trends
          fi
          exit "$status"

      - name: Keep the reports
        if: always()
        timeout-minutes: 30
        uses: actions/upload-artifact@v4
        with:
          name: reports
          path: upload

  # Upstream's newest releases, on a CPU, so that a change there shows within a day.
  latest:
    runs-on: ubuntu-latest
    timeout-minutes: 150
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v5
        timeout-minutes: 10

      - name: Run the recovery suite, the known defects and the whole stack
        timeout-minutes: 120
        run: make chaos-latest

      - name: Gather the reports
        if: always()
        timeout-minutes: 5
        run: .venv/latest/bin/trainquake export reports --out upload

      - name: Keep the reports
        if: always()
        timeout-minutes: 10
        uses: actions/upload-artifact@v4
        with:
          name: reports-latest
          path: upload
