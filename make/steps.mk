# make test-long [STEPS="chaos chaos:native"]   all that `make test` leaves out, at full size
# make test-short [STEPS=...]                   the short forms, which .ci/run runs
# A step is a target, and `:native` runs it with MODULE=native.
SHORT_STEPS := test-slow test-native test-matrix test-stores test-upgrade \
	test-schema test-quoted-keys test-sdks test-istio check-install test-dist test-bench \
	planted-bugs fuzz chaos chaos:native chaos-failover chaos-failover:native chaos-restarts \
	soak soak:native overload overload:native
# `make test` has the short forms of the first two: fixed seeds, and a stand-in for func-e.
LONG_STEPS := simulate test-func-e $(SHORT_STEPS) chaos-restarts:native

.PHONY: test-long test-short

test-long:
	@scripts/steps.sh $(or $(STEPS),$(LONG_STEPS))

test-short:
	@SHORT=1 scripts/steps.sh $(or $(STEPS),$(SHORT_STEPS))
