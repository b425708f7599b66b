# A route on which Envoy never creates the filter, so that requests without a key cost nothing.
# Put it before the route that it copies, and give it the same match and action.
#
# Do not use it with require_key, key_from_body or lookup, which must see requests without the header,
# or when an earlier filter adds the key: Envoy chooses a request's filters before any of them runs.
- match:
    prefix: /
    headers:
    - {name: idempotency-key, present_match: false}
    # With send_ids, the filter must remove a client's copies of these.
    - {name: idempotency-record, present_match: false}
    - {name: idempotency-run, present_match: false}
    - {name: idempotency-fingerprint, present_match: false}
    - {name: idempotency-operation, present_match: false}
    - {name: idempotency_record, present_match: false}
    - {name: idempotency_run, present_match: false}
    - {name: idempotency_fingerprint, present_match: false}
    - {name: idempotency_operation, present_match: false}
  route: {cluster: service, timeout: 60s}
  typed_per_filter_config:
    idempotency:
      "@type": type.googleapis.com/envoy.config.route.v3.FilterConfig
      disabled: true
