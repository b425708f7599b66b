# make test [FILTER=core_suite] [ENVOY_VERSION=1.36.4] [REDIS_BIN=valkey-server]
# The tests spend most of their time waiting, so more of them run at once than there are cores:
# TEST_THREADS in each of TEST_JOBS binaries. Each thread starts Envoys of its own, so plain
# `make test`, which has many binaries to share the cores, is quicker with fewer threads.
PLAIN_TEST := $(if $(FILTER),,$(filter test test-slow,$(MAKECMDGOALS)))
TEST_THREADS ?= $(if $(PLAIN_TEST),2,4)
TEST_JOBS ?= $(if $(PLAIN_TEST),6,2)
# 1 lets a test take over the Envoy process of an earlier one; see tests/support/spare.rs.
REUSE_ENVOY ?= 1

RUN_TESTS = REUSE_ENVOY=$(REUSE_ENVOY) scripts/test.sh $(TEST_JOBS) --test-threads=$(TEST_THREADS)

.PHONY: test test-slow test-upgrade test-binaries test-servers

test: module test-servers
	$(RUN_TESTS) $(or $(FILTER),$(call without,slow long))

test-slow: module test-servers
	$(RUN_TESTS) $(call tagged,slow long) $(SKIP_LONG)

# Only a long test loads the release's native module.
test-upgrade: module native test-servers
	@scripts/released.sh module $(if $(IS_SHORT),,native)
	cargo test --locked --test upgrade -- --ignored --test-threads=$(TEST_THREADS) $(SKIP_LONG) $(FILTER)

# This builds the examples and idemctl too.
test-binaries:
	cargo test --locked --no-run

test-servers:
	@scripts/envoy.sh which
	@scripts/redis.sh
