# For the Wasm module with `forward`, on a listener that has `tracing`. `idemctl add` writes this.
#
# Envoy gives a request its trace headers only in the router, which a detached request never
# reaches, and a Wasm call carries none. A Lua call does, so the script calls a listener that
# answers with them.
http_filters:
# Directly before the filter, or its reader. With no header in `keys`, any request may be keyed.
- name: idempotency_trace
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua
    clear_route_cache: false
    default_source_code:
      inline_string: |
        local keys = {"idempotency-key"}
        function envoy_on_request(stream)
          local keyed = #keys == 0 and stream:headers():get(":method") ~= "GET"
          for _, key in ipairs(keys) do keyed = keyed or stream:headers():get(key) ~= nil end
          if not keyed then return end
          local call = {[":method"] = "GET", [":path"] = "/", [":authority"] = "idempotency"}
          for name, value in pairs((stream:httpCall("idempotency_trace", call, "", 1000))) do
            if name:sub(1, 5) == "echo-" then stream:headers():replace(name:sub(6), value) end
          end
        end
        function envoy_on_response(stream)
          local outcome = stream:streamInfo():filterState():get("wasm.idempotency.outcome")
          if outcome then stream:streamInfo():dynamicMetadata():set("idempotency", "outcome", outcome) end
        end

# For the listener's `tracing`.
custom_tags:
- tag: idempotency.outcome
  metadata:
    kind: {request: {}}
    metadata_key: {key: idempotency, path: [{key: outcome}]}

static_resources:
  listeners:
  - name: idempotency_trace
    internal_listener: {}
    filter_chains:
    - filters:
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: idempotency_trace
          route_config:
            # One for each header of your tracer.
            response_headers_to_add:
            - header: {key: echo-traceparent, value: "%REQ(traceparent)%"}
            virtual_hosts:
            - name: echo
              domains: ["*"]
              routes: [{match: {prefix: /}, direct_response: {status: 204}}]
          http_filters:
          - name: envoy.filters.http.router
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
  - name: idempotency_trace
    circuit_breakers:
      thresholds: [{max_connections: 65536, max_pending_requests: 65536, max_requests: 65536}]
    load_assignment:
      cluster_name: idempotency_trace
      endpoints:
      - lb_endpoints:
        - endpoint: {address: {envoy_internal_address: {server_listener_name: idempotency_trace}}}
