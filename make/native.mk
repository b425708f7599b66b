# make test-native [NATIVE_ENVOYS=1.39.3] [FILTER=core_suite]
# The long runs take MODULE=native too: make chaos MODULE=native, and so on.
NATIVE_ENVOYS ?= 1.39.3 1.40.2
# Parts of the names of tests about what only the Wasm module has: an origin, a bridge, a reader
# and VMs.
WASM_WIRING := reader istio origin_suite:: make_run:: mapper:: bridge:: \
	server_names:: a_success_after_a_redirect a_misspelt_ forward_sets_the_deadline \
	beyond_the_callout_limit loses_its_endpoints a_retired_plugin vm_id outlasts_the_drain \
	a_name_that_moves secured_redis:: package:: missing_data::
NATIVE_SUITES := envoy policy faults operate safety deploy

.PHONY: test-native planted-native

test-native: module planted-native native demo test-servers
	@MODULE=native TEST_JOBS=$(TEST_JOBS) TEST_BINARIES='$(NATIVE_SUITES)' scripts/test-each.sh envoy \
		"$(NATIVE_ENVOYS)" --test-threads=6 $(addprefix --skip ,$(WASM_WIRING)) $(FILTER)
	@$(if $(FILTER),:,TEST_BINARIES='native envoy idemctl' scripts/test-each.sh envoy "$(NATIVE_ENVOYS)" --test-threads=6 --ignored --skip func_e::)

planted-native:
	cargo build --locked --package idempotency-native --profile native --features planted-panics
	@mkdir -p dist/planted
	@cp $(TARGET_DIR)/native/libidempotency_native.so dist/planted/libidempotency.so.new
	@mv dist/planted/libidempotency.so.new dist/planted/libidempotency.so
