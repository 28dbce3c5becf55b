PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# More arguments for pytest, as in: make chaos ARGS="-n 2"
ARGS ?=

LABS := test-docker test-slurm test-kubernetes test-ssh
NIGHTLY := $(abspath $(VENV))/torchft-nightly
LATEST := $(abspath $(VENV))/latest
FRAMEWORKS := $(abspath $(VENV))/framework-packages
GPU_PYTHON ?= 3.12
FOR_THE_GPU_MACHINE := $(BIN)/pip install --quiet -c constraints.txt --target build/gpu-packages --no-compile \
	--only-binary :all: --python-version $(GPU_PYTHON)
IN_LAB := LAB_VENV=$(abspath $(VENV)) containers/lab/lab run

.PHONY: chaos suites test test-slow test-soak $(LABS) rehearsal rehearsal-short
.PHONY: chaos-nightly chaos-latest test-gpu test-gpu-on-cpu gpu-packages
.PHONY: test-accuracy test-sanitized test-frameworks test-rdma lint docs repeat repeat-stack bench bench-checks bench-resume bench-real-bugs

## Break a real torchft job, and judge its recovery.
chaos: $(VENV)/installed
	$(BIN)/pytest suites/ -k recovery $(ARGS)

## Every suite.
suites: $(VENV)/installed
	$(BIN)/pytest suites/ $(ARGS)

## `chaos` on the pinned torchft-nightly, which is laid over the environment's torchft.
chaos-nightly: $(NIGHTLY)/installed
	PYTHONPATH=$(NIGHTLY) $(MAKE) chaos

## The newest releases that install together, whatever pyproject.toml admits, in an environment of their own:
## the recovery suite, the known defects and the whole stack. Then torch's own groups, on torchft's nightly.
chaos-latest:
	rm -rf $(LATEST)
	$(PYTHON) -m venv $(LATEST)
	$(LATEST)/bin/pip install --quiet -e ".[monarch,titan]"
	$(LATEST)/bin/pip install --quiet --upgrade torch torchft torchmonarch torchtitan
	$(LATEST)/bin/pip install --quiet --no-deps --target $(LATEST)/torchft-nightly torchft-nightly
	$(LATEST)/bin/pip list | grep '^torch'
	export PATH=$(LATEST)/bin:$$PATH; status=0; \
	pytest suites/ -k "recovery or known_defect" $(ARGS) || status=1; \
	trainquake run whole-stack --cluster containers/profiles/cpu-stack.toml || status=1; \
	PYTHONPATH=$(LATEST)/torchft-nightly pytest tests/host/test_native_groups.py -rs || status=1; \
	exit $$status

## trainquake's own tests. They wait as much as they work, so two run at a time; ARGS="-n 0" runs one.
test: $(VENV)/installed
	$(BIN)/pytest tests/ -m "not slow and not soak and not gpu" -n 2 --dist worksteal $(ARGS)

SLOW ?= tests/
test-slow: $(VENV)/installed
	$(BIN)/pytest $(SLOW) -m "slow and not soak" $(ARGS)

## The tests of the preloaded libraries, with those built under ASan and UBSan. Any report fails it.
SANITIZED := tests/host/test_being_watched.py tests/host/injectors/test_interposer.py tests/host/network/test_ports.py tests/host/network/test_socket_faults.py \
	tests/host/storage/test_durability.py tests/host/storage/test_storage_interposer.py
test-sanitized: $(VENV)/installed
	reports=$$(mktemp -d) && trap 'rm -rf $$reports' EXIT && chmod 1777 $$reports && status=0; \
	TRAINQUAKE_SANITIZE=1 ASAN_OPTIONS=log_path=$$reports/asan UBSAN_OPTIONS=log_path=$$reports/ubsan \
		$(BIN)/pytest $(SANITIZED) -m "not slow and not soak" $(ARGS) || status=1; \
	! grep -r '' $$reports && exit $$status
# ASan would make its log's folder through the guard, before it is ready. These tests read the job's output.
	TRAINQUAKE_SANITIZE=1 $(BIN)/pytest tests/host/guard/test_guard.py $(ARGS)

## Every GPU path that one GPU can exercise. With no GPU it skips, and says so.
test-gpu: $(VENV)/installed
	$(BIN)/pytest tests/gpu -rs --durations=5 $(ARGS)

## The same tests' bodies on the CPU.
test-gpu-on-cpu: $(VENV)/installed
	TRAINQUAKE_TEST_DEVICE=cpu $(BIN)/pytest tests/gpu $(ARGS)

## For a GPU machine with no network: what tests/gpu needs beyond torch, pytest and the other usual packages.
gpu-packages: $(VENV)/installed
	rm -rf build/gpu-packages
	$(FOR_THE_GPU_MACHINE) --no-deps torchft
	$(FOR_THE_GPU_MACHINE) charset-normalizer docker filelock junit-xml kingfisher-secret-scanner msgspec \
		'opentelemetry-sdk<1.46' opentelemetry-exporter-otlp-proto-http platformdirs pydantic pyroute2 tomlkit zlib-ng

## The judge on a few generated trainers. For its accuracy, run benchmarks/accuracy.py on a new seed.
test-accuracy: $(VENV)/installed
	$(BIN)/python benchmarks/accuracy.py --seed 1 --only 0,4,9,12,18,21,54,63 $(ARGS)

## Tests that take minutes each, and are left out of CI.
test-soak: $(VENV)/installed
	$(BIN)/pytest tests/ -m soak $(ARGS)

## `trainquake resume` on the examples for other frameworks. It takes about half an hour.
test-frameworks: $(FRAMEWORKS)/installed
	TRAINQUAKE_TEST_FRAMEWORKS=$(FRAMEWORKS) $(BIN)/pytest tests/explore/test_frameworks.py $(ARGS)

## Start that backend's lab, which needs root, and run the contract and the backend's own tests in it.
## A lab's TMPDIR goes with it, so the tests' folders are kept outside.
$(LABS): test-%: $(VENV)/installed
	$(IN_LAB) $* env PYTEST_DEBUG_TEMPROOT=/tmp pytest tests/backends -p no:cacheprovider -m "not soak" $(ARGS)

## Boot a virtual machine that has Soft-RoCE, and break real queue pairs in it. It takes up to half an hour.
test-rdma: $(VENV)/installed
	LAB_VENV=$(abspath $(VENV)) containers/lab/rdma pytest tests/rdma -p no:cacheprovider $(ARGS)

## The nightly's own steps and profiles on a CPU, in the Docker and SLURM labs. It needs root, and 25 minutes.
rehearsal: $(VENV)/installed
	$(BIN)/python containers/rehearsal/night.py
	$(IN_LAB) docker python containers/rehearsal/rehearse.py
	$(IN_LAB) slurm python containers/rehearsal/rehearse.py

rehearsal-short: $(VENV)/installed
	$(IN_LAB) docker python containers/rehearsal/rehearse.py --short

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(BIN)/mypy containers/rehearsal

## Write what the manual takes from the code.
docs: $(VENV)/installed
	$(BIN)/python docs/defect_tables.py
	$(BIN)/trainquake schema > docs/scenario.schema.json

## Look for flakes: the recovery suite ten times, stopping at the first red.
repeat: $(VENV)/installed
	for round in 1 2 3 4 5 6 7 8 9 10; do $(BIN)/pytest -q suites/ -k recovery $(ARGS) || exit 1; done

## The same for Monarch, torchft and TorchTitan together.
repeat-stack: $(VENV)/installed
	for round in 1 2 3 4 5 6 7 8 9 10; do \
		$(BIN)/trainquake run whole-stack --cluster containers/profiles/cpu-stack.toml || exit 1; done

## Speed. Exits 1 on a missed target, after running them all.
bench: $(VENV)/installed
	status=0; for name in fault_timing probe_overhead guard_overhead allreduce_overhead cycles intake large_history time_to_verdict trend_year; do \
		$(BIN)/python benchmarks/$$name.py || status=1; done; exit $$status

## How well the checks and the search find what is wrong. It takes hours.
bench-checks: $(VENV)/installed
	status=0; for name in accuracy planted_bugs false_alarms search_speed defect_rates trend_alarms; do \
		$(BIN)/python benchmarks/$$name.py || status=1; done; exit $$status

## `trainquake resume` against ckpt-chaos.
bench-resume: $(FRAMEWORKS)/installed
	PYTHONPATH=$(FRAMEWORKS) $(BIN)/python benchmarks/crash_points.py

## `trainquake resume` on public bugs, before and after their fixes. It downloads 11 GB, and takes hours.
bench-real-bugs: $(VENV)/installed
	$(BIN)/python benchmarks/real_bugs.py $(ARGS)

$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "trainquake needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev,kubernetes,monarch,s3,titan]"
	touch $@

$(NIGHTLY)/installed: $(VENV)/installed
	rm -rf $(NIGHTLY)
	$(BIN)/pip install --quiet -c constraints.txt --no-deps --target $(NIGHTLY) torchft-nightly
	touch $@

# Apart from the environment, since transformers and TorchTitan need different versions of huggingface-hub.
$(FRAMEWORKS)/installed: $(VENV)/installed
	rm -rf $(FRAMEWORKS)
	$(BIN)/pip install --quiet --no-deps --target $(FRAMEWORKS) \
		accelerate==1.16.0 ckpt-chaos==0.1.8 deepspeed==0.20.4 lightning==2.6.6 torchmetrics transformers==5.27.1
	$(BIN)/pip install --quiet --target $(FRAMEWORKS) 'huggingface-hub>=2.4,<3' 'kernels>=0.19.1,<0.20' lightning-utilities regex \
		hjson msgpack ninja py-cpuinfo
	touch $@
