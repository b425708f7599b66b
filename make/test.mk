# make test [FILTER=core_suite] [ENVOY_VERSION=1.36.4] [REDIS_BIN=valkey-server]
# The tests spend most of their time waiting, so more of them run at once than there are cores:
# TEST_THREADS in each of TEST_JOBS binaries. Each thread starts Envoys of its own, so plain
# `make test`, which has many binaries to share the cores, is quicker with fewer threads.
PLAIN_TEST := $(if $(FILTER),,$(filter test,$(MAKECMDGOALS)))
TEST_THREADS ?= $(if $(PLAIN_TEST),2,4)
TEST_JOBS ?= $(if $(PLAIN_TEST),4,2)
# 1 lets a test take over the Envoy process of an earlier one; see tests/support/spare.rs.
REUSE_ENVOY ?= 1
# Parts of the names of the tests that plain `make test` leaves to `make test-matrix`: the rarer
# setups, and those that start many Envoys. FILTER=matrix_only stands for them all.
MATRIX_ONLY := matrix_only istio:: istio_updates:: istio_suite:: secured_redis:: following:: \
	reader:: replicas:: ordinary:: discovery:: policy_files:: two_envoys \
	bad_config:: reloads:: budget::five_hundred protection::a_fleet \
	protection::a_missing_or_malformed json_with_millions a_full_store_refuses make_run::store \
	add::an_inline_filter_on_a_redis_cluster add::listeners_added add::an_http2_service add::camel_case_json \
	a_change_needs_the_replicas gauges_add_up_over_workers across_the_workers the_mtls_peer \
	ext_authz_metadata jwt::a_token_without_a_subject

.PHONY: test test-upgrade test-servers

test: module demo test-servers
	REUSE_ENVOY=$(REUSE_ENVOY) scripts/test.sh $(TEST_JOBS) --test-threads=$(TEST_THREADS) \
		$(or $(patsubst matrix_only,$(MATRIX_ONLY),$(FILTER)),$(addprefix --skip ,$(MATRIX_ONLY)))

test-upgrade: module native test-servers
	@scripts/released.sh
	cargo test --locked --test upgrade -- --ignored --test-threads=$(TEST_THREADS) $(FILTER)

test-servers:
	@scripts/envoy.sh which
	@scripts/redis.sh
