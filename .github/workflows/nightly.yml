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
    timeout-minutes: 1200
    env:
      # The controller needs no GPU build of torch: the job runs in the image.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v5

      - name: Install trainquake, and build the image
        run: |
          make .venv/installed
          docker build --tag trainquake-rocm --file containers/rocm.Dockerfile containers

      - name: Remove what an earlier night left
        run: .venv/bin/trainquake cleanup

      - name: Try the cluster with a short job
        timeout-minutes: 30
        # This shell fails the step if any part of the pipe fails.
        shell: bash
        run: |
          mkdir -p reports
          .venv/bin/trainquake doctor --cluster containers/profiles/mi300-docker.toml | tee reports/doctor.txt

      - name: Run the suites
        # Shorter than the job's limit, so that the steps below still run. The first night, with no
        # baselines in the cache, is the longest: see docs/nightly.md.
        timeout-minutes: 1080
        env:
          TESTS: ${{ inputs.tests }}
        run: exec .venv/bin/pytest suites/ -k "$TESTS" --chaos-cluster containers/profiles/mi300-docker.toml

      - name: Clean up
        if: always()
        run: .venv/bin/trainquake cleanup

      - name: Write the job's summary
        if: always()
        run: |
          if [ -f reports/latest/summary.md ]; then
            cat reports/latest/summary.md
          else
            echo "**No verdict:** pytest did not get as far as its reports."
            if [ -f reports/doctor.txt ]; then echo && sed 's/^/    /' reports/doctor.txt; fi
          fi >> "$GITHUB_STEP_SUMMARY"

      - name: Publish JUnit
        if: always()
        uses: mikepenz/action-junit-report@v5
        with:
          report_paths: reports/pytest-*/junit.xml
          require_tests: true

      - name: Keep the reports
        if: always()
        uses: actions/upload-artifact@v4
        with:
          name: reports
          path: |
            reports/pytest-*
            reports/doctor*
