# make bench [SCENARIOS="fresh replay*"] [COMPARE="a.wasm b.wasm"]; see bench/README.md.
# The short form of `test-bench`. All of them take five minutes, even at a second each.
SAMPLE_SCENARIOS := costs fresh released-fresh replay-fastify native-replay-http2
SCENARIOS ?= $(if $(IS_SHORT),$(SAMPLE_SCENARIOS),all)
COMPARE ?=
ROUNDS ?= 5
DURATION ?= 2
RATE ?= 500
OUT ?= $(TARGET_DIR)/bench
CLIENT_PROFILE ?= release
# With the default features, the dev profile finds all that the tests have built.
CLIENT_FEATURES = $(if $(filter dev,$(CLIENT_PROFILE)),,--no-default-features)

BENCH_VENV := $(CURDIR)/.tools/bench-venv
# Debian keeps nginx in sbin.
BENCH_PYTHON := PATH="$$PATH:/usr/sbin" $(BENCH_VENV)/bin/python

.PHONY: bench test-bench lint-bench bench-tools

bench: module native bench-tools
	cargo build --locked --quiet $(CLIENT_FEATURES) --profile $(CLIENT_PROFILE) --example http2_load
	@RELEASE=$$(scripts/released.sh module $(if $(IS_SHORT),,native)) && export RELEASE && \
		HTTP2_LOAD=$(abspath $(TARGET_DIR))/$(subst dev,debug,$(CLIENT_PROFILE))/examples/http2_load $(BENCH_PYTHON) bench/main.py --scenarios '$(SCENARIOS)' --compare '$(COMPARE)' \
		--rounds '$(ROUNDS)' --duration '$(DURATION)' --rate '$(RATE)' --out '$(OUT)'

# Shows that wrong answers are caught, and that each of SCENARIOS runs. Its figures mean nothing.
test-bench: module bench-tools
	$(BENCH_PYTHON) -m unittest discover --start-directory bench
	$(MAKE) bench ROUNDS=1 DURATION=1 CLIENT_PROFILE=dev OUT=$(TARGET_DIR)/test-bench

lint-bench:
	@bench/install.sh
	cd bench && $(BENCH_VENV)/bin/ruff check && $(BENCH_VENV)/bin/ruff format --check
	cd bench && $(BENCH_VENV)/bin/mypy *.py peers/*.py
	cd bench/peers && npx eslint . && npx tsc --noEmit --allowJs --checkJs --strict --skipLibCheck \
		--module nodenext --types node fastify-app.js

bench-tools:
	@scripts/require.sh wrk=wrk nginx=nginx-light
	@bench/install.sh
