.PHONY: dist test-dist

dist: build native
	scripts/package.sh

# Takes minutes: one test builds a fresh clone. The short form leaves that out, and packs the
# unoptimised idemctl of the tests.
test-dist: module native $(if $(IS_SHORT),test-binaries,idemctl)
	@scripts/require.sh skopeo=skopeo
	$(if $(IS_SHORT),install --strip $(TARGET_DIR)/debug/idemctl dist/)
	cargo test --locked --test deploy package:: -- --include-ignored $(SKIP_LONG)
