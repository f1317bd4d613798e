# Each target first installs what it needs. After any of them, plain `cargo` works too.

# rustup's folder is missing from PATH in shells that read no profile.
export PATH := $(PATH):$(or $(CARGO_HOME),$(HOME)/.cargo)/bin
# Through env, because make before 4.4 looks commands up in the PATH it was started with.
CARGO := env cargo
CARGO_TEST := $(CARGO) test --locked --workspace --features sabotage
# Unit tests compile the server a second time, and optimising that copy takes longer than they run.
UNIT_TESTS := $(CARGO_TEST) --lib --config profile.dev.package.tabletd.opt-level=0
OTHER_TESTS := $(CARGO_TEST) --bins --test '*'

# Only when TABLETD_BIN does not name the server for the tests in Python.
BUILD_DEBUG := $(if $(TABLETD_BIN),,$(CARGO) build --locked)
COMPAT_PYTHON = scripts/compat.sh -m 'not java and not rust' $(PYTEST_ARGS)

.PHONY: build run test compat compat-python lint faults upgrade-test bench bench-cluster setup deploy-test image image-test
.PHONY: kubernetes-test dist dist-test suite-unit suite-cluster suite-compat suite-deploy

build:
	@scripts/setup.sh build
	$(CARGO) build --release --locked

dist: build
	scripts/dist.sh

dist-test: dist
	scripts/dist-test.sh $(PYTEST_ARGS)

run: build
	target/release/tabletd dev --demo

# Many tests wait for timeouts, so the suites run side by side, with more threads than cores.
test:
	@scripts/setup.sh test
	$(UNIT_TESTS) --no-run
	$(OTHER_TESTS) --no-run
	@$(MAKE) --no-print-directory --jobs --keep-going --output-sync=target suite-unit suite-cluster suite-compat suite-deploy

suite-unit:
	$(UNIT_TESTS) --no-fail-fast
	$(CARGO_TEST) --doc

suite-cluster:
	$(OTHER_TESTS) --no-fail-fast -- --test-threads=$$(($$(nproc) + 3))

suite-compat:
	$(COMPAT_PYTHON)

suite-deploy:
	scripts/deploy-test.sh

compat:
	@scripts/setup.sh test java
	$(BUILD_DEBUG)
	scripts/compat.sh $(PYTEST_ARGS)

compat-python:
	@scripts/setup.sh build python
	$(BUILD_DEBUG)
	$(COMPAT_PYTHON)

lint:
	@scripts/setup.sh lint
	$(CARGO) fmt --check --all
	$(CARGO) fmt --check --manifest-path compat/rust/Cargo.toml
	$(CARGO) clippy --locked --workspace --all-targets --all-features -- -D warnings
	@# Without the features that the server and the tests switch on.
	$(CARGO) clippy --locked --package tabletd-client --package tabletd-core -- -D warnings
	scripts/lint-python.sh

faults:
	@scripts/setup.sh test
	FAULTS_SEED=$(or $(SEED),$$(date +%s)) FAULTS_DURATION=$(or $(DURATION),5m) FAULTS_WITHOUT=$(WITHOUT) \
		$(CARGO) test --release --locked --features sabotage --test cluster promises_hold_under_random_faults -- --nocapture

upgrade-test:
	@scripts/setup.sh build python
	$(BUILD_DEBUG)
	scripts/upgrade-test.sh

bench:
	@scripts/setup.sh bench
	$(CARGO) bench --locked --bench peers -- $(BENCH_ARGS)

bench-cluster:
	@scripts/setup.sh test
	$(CARGO) bench --locked --bench cluster -- $(BENCH_ARGS)

setup:
	@scripts/setup.sh test lint

deploy-test:
	@scripts/setup.sh build python
	$(BUILD_DEBUG)
	scripts/deploy-test.sh $(PYTEST_ARGS)

kubernetes-test:
	@scripts/setup.sh build python
	$(BUILD_DEBUG)
	scripts/deploy-test.sh -m kubernetes $(PYTEST_ARGS)

image:
	scripts/image.sh

image-test: build image
	scripts/image-test.sh $(PYTEST_ARGS)
