# The pieces that `add` writes only for Istio.

# A WasmPlugin's spec. STATS runs after authorization, and the higher priority first.
plugin:
  selector: {matchLabels: $0}
  match: [{mode: $1, ports: $2}]
  url: $3
  phase: STATS
  priority: $4
  failStrategy: FAIL_RELOAD
cors:
  name: envoy.filters.http.cors
  typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.cors.v3.Cors}
discovered_bridge:
  name: $0
  config_discovery:
    config_source: $1
    type_urls:
    - type.googleapis.com/envoy.extensions.filters.network.wasm.v3.Wasm
    # What the agent puts there, denying everything, when the download fails.
    - type.googleapis.com/envoy.extensions.filters.network.rbac.v3.RBAC

# For a gateway's origin.
gateway_filters:
# Without it, a sidecar whose port names no protocol takes the request for plain TCP.
- name: istio.alpn
  is_optional: true
  typed_config:
    "@type": type.googleapis.com/xds.type.v3.TypedStruct
    type_url: type.googleapis.com/istio.envoy.config.filter.http.alpn.v2alpha1.FilterConfig
    value:
      alpn_override:
      - {upstream_protocol: HTTP11, alpn_override: [istio-http/1.1, istio, http/1.1]}
      - {upstream_protocol: HTTP2, alpn_override: [istio-h2, istio, h2]}
- name: envoy.filters.http.fault
  typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.fault.v3.HTTPFault}

# For a sidecar's origin.
sidecar_routes:
  route_config:
    validate_clusters: false
    virtual_hosts: [{name: inbound, domains: ["*"], routes: [{match: {prefix: /}, route: {cluster: $0, timeout: 0s}}]}]
# Istio's inbound cluster connects to the address that the client dialled, and an internal
# connection has none.
destination:
  name: envoy.filters.http.set_filter_state
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.filters.http.set_filter_state.v3.Config
    on_request_headers:
    - object_key: envoy.network.transport_socket.original_dst_address
      format_string: {text_format_source: {inline_string: $0}}
