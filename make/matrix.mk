# make test-matrix [ENVOY_VERSIONS="1.36.4 1.40.2"] [FILTER=...]
# make test-stores [STORE_SERVERS="valkey-server=9"] [FILTER=...]
ENVOY_VERSIONS ?= 1.36.4 1.37.0 1.38.2 1.39.3 1.40.2
# Packages of conda-forge.
STORE_SERVERS ?= redis-server=7.0 redis-server=8 valkey-server=9

.PHONY: test-matrix test-stores

test-matrix: module
	@TEST_JOBS=$(TEST_JOBS) scripts/test-each.sh envoy "$(ENVOY_VERSIONS)" --test-threads=$(TEST_THREADS) \
		$(or $(FILTER),$(MATRIX_ONLY) core_suite:: origin_suite:: istio \
			golden_ids:: mapper:: redirects:: server_names:: upgrades:: do_not_pass_the_bridge \
			field_cases::)

test-stores: module
	@TEST_JOBS=$(TEST_JOBS) scripts/test-each.sh store "$(STORE_SERVERS)" --test-threads=$(TEST_THREADS) \
		$(or $(FILTER),store_suite:: secured_redis:: real_redis:: replicas::a_silent)
