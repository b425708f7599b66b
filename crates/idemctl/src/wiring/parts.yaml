# The pieces of Envoy config that `add` writes. The code beside this file fits them together.

internal_listeners:
  name: envoy.bootstrap.internal_listener
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.bootstrap.internal_listener.v3.InternalListener

# An internal listener and its cluster, both with one name.
listener:
  name: $name
  internal_listener: {}
  filter_chains:
  - filters:
    - name: envoy.filters.network.http_connection_manager
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
        stat_prefix: $name
cluster:
  name: $name
  # Envoy's default of 1024 would refuse requests long before the filter's memory_budget does.
  circuit_breakers: &limits
    thresholds: [{max_connections: 65536, max_pending_requests: 65536, max_requests: 65536}]
  typed_extension_protocol_options:
    envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
      "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
      # With HTTP/2, one malformed message would close the connection under every running request.
      explicit_http_config: {http_protocol_options: {}}
  load_assignment:
    cluster_name: $name
    endpoints:
    - lb_endpoints:
      - endpoint: {address: {envoy_internal_address: {server_listener_name: $name}}}

# The origin's connection manager.
origin:
  # The public listener has already dealt with these three headers.
  forward_client_cert_details: ALWAYS_FORWARD_ONLY
  generate_request_id: false
  server_header_transformation: PASS_THROUGH
  # A connection that is closed just as a request is written would leave its outcome unknown.
  common_http_protocol_options: {idle_timeout: 0s}
  # Marks Envoy's own replies, so that the filter can tell "never sent" from "may have run".
  local_reply_config:
    mappers:
    - filter: {not_health_check_filter: {}}
      headers_to_add:
      - header: {key: idempotency-proxy-flags, value: "%RESPONSE_FLAGS%"}
      - header: {key: idempotency-proxy-attempts, value: "%UPSTREAM_REQUEST_ATTEMPT_COUNT%"}
# Says that Envoy followed a redirect: the service has then answered once, whatever comes next.
# Also says which cluster had the request, since only that service can deny the run.
marker:
  name: idempotency_redirect_mark
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
    mutations:
      response_mutations:
      - append:
          header: {key: idempotency-proxy-redirects, value: "%FILTER_STATE(num_internal_redirects:PLAIN)%"}
          append_action: OVERWRITE_IF_EXISTS_OR_ADD
      - append:
          header: {key: idempotency-proxy-cluster, value: "%UPSTREAM_CLUSTER_RAW%"}
          append_action: OVERWRITE_IF_EXISTS_OR_ADD
# One attempt, whatever the route's policy: a retry on 5xx would run the operation again. The
# filter itself resends a request that found no connection.
send_once:
  name: idempotency_send_once
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
    mutations:
      request_mutations:
      - append:
          header: {key: x-envoy-max-retries, value: "0"}
          append_action: OVERWRITE_IF_EXISTS_OR_ADD
# Denies the requests that match any of the permissions.
loop_guard:
  name: idempotency_loop_guard
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC
    rules: {action: DENY, policies: {loop: {permissions: $permissions, principals: [{any: true}]}}}
# These two carry the public listener's address from the origin's cluster to its listener.
address_passer:
  name: envoy.transport_sockets.internal_upstream
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.transport_sockets.internal_upstream.v3.InternalUpstreamTransport
    passthrough_metadata: [{kind: {host: {}}, name: envoy.filters.listener.original_dst}]
    transport_socket:
      name: envoy.transport_sockets.raw_buffer
      typed_config: {"@type": type.googleapis.com/envoy.extensions.transport_sockets.raw_buffer.v3.RawBuffer}
address_restorer:
  name: envoy.filters.listener.original_dst
  typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.listener.original_dst.v3.OriginalDst}
router: &router
  name: envoy.filters.http.router
  typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router}

# Wasm can only make HTTP calls, so the bridge unwraps them for the tunnel.
bridge:
  name: idempotency_bridge
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.filters.network.wasm.v3.Wasm
    config:
      name: idempotency_bridge
      failure_policy: FAIL_RELOAD
      vm_config: {vm_id: idempotency_bridge, runtime: envoy.wasm.runtime.v8, code: $code}
      configuration:
        "@type": type.googleapis.com/google.protobuf.StringValue
        value: '{"role": "bridge"}'
# The tunnel's connection manager.
tunnel:
  codec_type: HTTP1
  # When Redis hangs up, the filter must not be left a connection that leads nowhere.
  delayed_close_timeout: 0s
  upgrade_configs: [{upgrade_type: CONNECT}]
  route_config: {virtual_hosts: [$seed_host]}
  http_filters: [*router]
# A virtual host that connects the calls for one domain to a cluster.
tunnel_host:
  name: $name
  domains: [$domain]
  routes:
  - match: {connect_matcher: {}}
    route: {cluster: $cluster, upgrade_configs: [{upgrade_type: CONNECT, connect_config: {}}]}
# The servers that the options give.
seeds:
  name: idempotency_redis
  cluster_type:
    name: envoy.cluster.dns
    typed_config:
      "@type": type.googleapis.com/envoy.extensions.clusters.dns.v3.DnsCluster
      dns_lookup_family: V4_PREFERRED
      dns_refresh_rate: 1s
  # Under store_timeout, so that the filter hears that nothing was sent.
  connect_timeout: 0.9s
  circuit_breakers: *limits
  load_assignment: {cluster_name: idempotency_redis, endpoints: [{lb_endpoints: $endpoints}]}
# The servers that a Sentinel or a node names, by address or by host name.
nodes:
  name: idempotency_redis_nodes
  lb_policy: CLUSTER_PROVIDED
  connect_timeout: 0.9s
  circuit_breakers: *limits
  cluster_type:
    name: envoy.clusters.dynamic_forward_proxy
    typed_config:
      "@type": type.googleapis.com/envoy.extensions.clusters.dynamic_forward_proxy.v3.ClusterConfig
      dns_cache_config: &names
        {name: idempotency_redis_nodes, dns_lookup_family: V4_PREFERRED, dns_refresh_rate: 1s, dns_min_refresh_rate: 1s}
node_resolver:
  name: envoy.filters.http.dynamic_forward_proxy
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.filters.http.dynamic_forward_proxy.v3.FilterConfig
    dns_cache_config: *names

# The filter of each module.
wasm_filter:
  name: idempotency
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
    config:
      name: idempotency
      # Lets the filter read the body while it holds the headers back.
      allow_on_headers_stop_iteration: true
      failure_policy: FAIL_RELOAD
      vm_config: {vm_id: idempotency, runtime: envoy.wasm.runtime.v8, code: {local: {filename: $module}}}
      configuration: &settings {"@type": type.googleapis.com/google.protobuf.StringValue, value: $text}
native_filter:
  name: idempotency
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.filters.http.dynamic_modules.v3.DynamicModuleFilter
    dynamic_module_config: {module: {local: {filename: $module}}}
    filter_name: idempotency
    filter_config: *settings
# Keeps a keyed request running when its client hangs up.
guard:
  name: idempotency_guard
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.filters.network.dynamic_modules.v3.DynamicModuleNetworkFilter
    dynamic_module_config: {module: {local: {filename: $module}}}
    filter_name: idempotency_guard
# Lets the guard hide a TCP reset. It gets the guard's dynamic_module_config.
guard_socket:
  name: idempotency_guard
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.transport_sockets.dynamic_modules.v3.DynamicModuleTransportSocket
    transport_socket_name: idempotency_guard
# Gives the native module's metrics the names that the dashboard and the alerts expect.
metric_names:
  name: idempotency
  static_layer: {envoy.reloadable_features.dynamic_modules_strip_custom_stat_prefix: true}

# What a twin matches besides what its route does.
keyed_requests:
- {name: $header, present_match: true}
- {name: ":method", string_match: {safe_regex: {regex: $methods}}}

# By this a connection manager gets a route table from a control plane.
subscription:
  rds:
    route_config_name: $target
    config_source: &ads {ads: {}, initial_fetch_timeout: 0s, resource_api_version: V3}

# The rest is only for Istio.

# A WasmPlugin's spec. STATS runs after authorization, and the higher priority first.
wasm_plugin:
  selector: {matchLabels: $labels}
  match: [{mode: $mode, ports: $ports}]
  url: $url
  phase: STATS
  priority: $priority
  failStrategy: FAIL_RELOAD
cors:
  name: envoy.filters.http.cors
  typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.cors.v3.Cors}
discovered_bridge:
  name: $name
  config_discovery:
    config_source: *ads
    type_urls:
    - type.googleapis.com/envoy.extensions.filters.network.wasm.v3.Wasm
    # What the agent puts there, denying everything, when the download fails.
    - type.googleapis.com/envoy.extensions.filters.network.rbac.v3.RBAC

# A waypoint ends mTLS on another listener, so the filter gets the peer as a credential in a header.
waypoint_peer:
  name: idempotency_peer
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
    mutations:
      request_mutations:
      - remove: x-peer-principal
      - append:
          header: {key: x-peer-principal, value: "%FILTER_STATE(io.istio.peer_principal:PLAIN)%"}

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
    virtual_hosts: [{name: inbound, domains: ["*"], routes: [{match: {prefix: /}, route: {cluster: $target, timeout: 0s}}]}]
# Istio's inbound cluster connects to the address that the client dialled, and an internal
# connection has none.
destination:
  name: envoy.filters.http.set_filter_state
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.filters.http.set_filter_state.v3.Config
    on_request_headers:
    - object_key: envoy.network.transport_socket.original_dst_address
      format_string: {text_format_source: {inline_string: $address}}
