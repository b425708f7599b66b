.PHONY: idemctl check-install

build: idemctl

idemctl:
	cargo build --locked --release --bin idemctl
	@mkdir -p dist
	@cp $(TARGET_DIR)/release/idemctl dist/idemctl.new
	@mv dist/idemctl.new dist/idemctl

# Installs the last commit as a user would. A shared target folder would hand it the working
# copy's build, so it gets a temporary one. The short form shows only that idemctl compiles without
# the features that the tests turn on in its dependencies.
check-install:
ifdef IS_SHORT
	$(CHECKS_ENV) cargo check --locked --bin idemctl
else
	env -u CARGO_TARGET_DIR cargo install --locked --debug --force --root .tools/installed \
		--git file://$(CURDIR) envoy-idempotency
	.tools/installed/bin/idemctl check envoy/redis.yaml
endif
