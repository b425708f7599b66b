# make overload [SHORT=1] [FILTER="storm waiters"]
# It takes the whole machine. SHORT=1 asserts the counts, and not the speeds.
.PHONY: overload

# The full form's clients must be fast enough to overload Envoy, so they are optimised.
OVERLOAD_PROFILE = $(if $(IS_SHORT),,--release --no-default-features)

overload: $(CHOSEN_MODULE) test-servers
	SHORT='$(SHORT)' FILTER='$(FILTER)' cargo test --locked $(OVERLOAD_PROFILE) \
		--test overload -- --ignored --nocapture
