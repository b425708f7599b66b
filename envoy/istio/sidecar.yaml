# What `idemctl add` prints for the sidecars of one workload (orders, container port 8080), with records
# in Redis. Run it on your own resources, as docs/istio.md shows, rather than edit this.

apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata: {name: idempotency, namespace: shop, labels: {idempotency-part: wiring}}
spec:
  workloadSelector: {labels: {app: orders}}
  configPatches:
  - applyTo: LISTENER
    match: {context: SIDECAR_INBOUND}
    patch:
      operation: ADD
      value:
        name: idempotency_origin
        internal_listener: {}
        filter_chains:
        - filters:
          - name: envoy.filters.network.http_connection_manager
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
              stat_prefix: idempotency_origin
              forward_client_cert_details: ALWAYS_FORWARD_ONLY
              generate_request_id: false
              server_header_transformation: PASS_THROUGH
              common_http_protocol_options: {idle_timeout: 0s, max_headers_count: 200}
              local_reply_config:
                mappers:
                - filter: {not_health_check_filter: {}}
                  headers_to_add:
                  - header: {key: idempotency-proxy-flags, value: "%RESPONSE_FLAGS%"}
                  - header:
                      key: idempotency-proxy-attempts
                      value: "%UPSTREAM_REQUEST_ATTEMPT_COUNT%"
              max_request_headers_kb: 120
              http_filters:
              - name: idempotency_redirect_mark
                typed_config:
                  "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
                  mutations:
                    response_mutations:
                    - append:
                        header:
                          key: idempotency-proxy-redirects
                          value: "%FILTER_STATE(num_internal_redirects:PLAIN)%"
                        append_action: OVERWRITE_IF_EXISTS_OR_ADD
                    - append:
                        header: {key: idempotency-proxy-cluster, value: "%UPSTREAM_CLUSTER_RAW%"}
                        append_action: OVERWRITE_IF_EXISTS_OR_ADD
              - name: idempotency_send_once
                typed_config:
                  "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
                  mutations:
                    request_mutations:
                    - append:
                        header: {key: x-envoy-max-retries, value: "0"}
                        append_action: OVERWRITE_IF_EXISTS_OR_ADD
              - name: envoy.filters.http.set_filter_state
                typed_config:
                  "@type": type.googleapis.com/envoy.extensions.filters.http.set_filter_state.v3.Config
                  on_request_headers:
                  - object_key: envoy.network.transport_socket.original_dst_address
                    format_string: {text_format_source: {inline_string: "%ENVIRONMENT(INSTANCE_IP)%:8080"}}
              - name: envoy.filters.http.router
                typed_config:
                  "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
              stream_idle_timeout: 0s
              route_config:
                validate_clusters: false
                virtual_hosts:
                - name: inbound
                  domains: ["*"]
                  routes:
                  - match: {prefix: /}
                    route: {cluster: "inbound|8080||", timeout: 0s}
  - applyTo: EXTENSION_CONFIG
    patch:
      operation: ADD
      value:
        name: idempotency_bridge
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.wasm.v3.Wasm
          config:
            name: idempotency_bridge
            failure_policy: FAIL_RELOAD
            vm_config:
              vm_id: idempotency_bridge
              runtime: envoy.wasm.runtime.v8
              code:
                remote:
                  http_uri:
                    uri: "oci://registry.example.com/envoy-idempotency:0.1.0"
                    timeout: 30s
            configuration:
              "@type": type.googleapis.com/google.protobuf.StringValue
              value: "{\"role\": \"bridge\"}"
  - applyTo: LISTENER
    match: {context: SIDECAR_INBOUND}
    patch:
      operation: ADD
      value:
        name: idempotency_store
        internal_listener: {}
        filter_chains:
        - filters:
          - name: idempotency_bridge
            config_discovery:
              config_source: {ads: {}, initial_fetch_timeout: 0s, resource_api_version: V3}
              type_urls:
              - type.googleapis.com/envoy.extensions.filters.network.wasm.v3.Wasm
              - type.googleapis.com/envoy.extensions.filters.network.rbac.v3.RBAC
          - name: envoy.filters.network.http_connection_manager
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
              stat_prefix: idempotency_store
              codec_type: HTTP1
              delayed_close_timeout: 0s
              upgrade_configs:
              - upgrade_type: CONNECT
              route_config:
                virtual_hosts:
                - name: seed
                  domains: ["seed.invalid:1"]
                  routes:
                  - match: {connect_matcher: {}}
                    route:
                      cluster: idempotency_redis
                      upgrade_configs:
                      - upgrade_type: CONNECT
                        connect_config: {}
              http_filters:
              - name: envoy.filters.http.router
                typed_config:
                  "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  - applyTo: CLUSTER
    match: {context: SIDECAR_INBOUND}
    patch:
      operation: ADD
      value:
        name: idempotency_origin
        circuit_breakers:
          thresholds:
          - max_connections: 65536
            max_pending_requests: 65536
            max_requests: 65536
        typed_extension_protocol_options:
          envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
            "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
            explicit_http_config: {http_protocol_options: {}}
            common_http_protocol_options:
              max_headers_count: 200
              max_response_headers_kb: 160
              max_requests_per_connection: 1
        load_assignment:
          cluster_name: idempotency_origin
          endpoints:
          - lb_endpoints:
            - endpoint:
                address: {envoy_internal_address: {server_listener_name: idempotency_origin}}
  - applyTo: CLUSTER
    match: {context: SIDECAR_INBOUND}
    patch:
      operation: ADD
      value:
        name: idempotency_store
        circuit_breakers:
          thresholds:
          - max_connections: 65536
            max_pending_requests: 65536
            max_requests: 65536
        typed_extension_protocol_options:
          envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
            "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
            explicit_http_config: {http_protocol_options: {}}
            upstream_http_protocol_options: {auto_sni: true}
            common_http_protocol_options: {idle_timeout: 30s, max_connection_duration: 2s}
        load_assignment:
          cluster_name: idempotency_store
          endpoints:
          - lb_endpoints:
            - endpoint:
                address: {envoy_internal_address: {server_listener_name: idempotency_store}}
  - applyTo: CLUSTER
    match: {context: SIDECAR_INBOUND}
    patch:
      operation: ADD
      value:
        name: idempotency_redis
        cluster_type:
          name: envoy.cluster.dns
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.clusters.dns.v3.DnsCluster
            dns_lookup_family: V4_PREFERRED
            dns_refresh_rate: 1s
            all_addresses_in_single_endpoint: true
        connect_timeout: 0.9s
        circuit_breakers:
          thresholds:
          - max_connections: 65536
            max_pending_requests: 65536
            max_requests: 65536
        load_assignment:
          cluster_name: idempotency_redis
          endpoints:
          - lb_endpoints:
            - endpoint:
                address:
                  socket_address: {address: redis.redis.svc.cluster.local, port_value: 6379}
---
apiVersion: extensions.istio.io/v1alpha1
kind: WasmPlugin
metadata:
  name: idempotency-reader
  namespace: shop
  labels: {idempotency-part: filter}
spec:
  selector: {matchLabels: {app: orders}}
  match:
  - mode: SERVER
    ports:
    - number: 8080
  url: "oci://registry.example.com/envoy-idempotency:0.1.0"
  phase: STATS
  priority: -100
  failStrategy: FAIL_RELOAD
  vmConfig:
    env:
    - name: IDEMPOTENCY_RECORD_KEY
      valueFrom: HOST
    - name: IDEMPOTENCY_REDIS_PASSWORD
      valueFrom: HOST
  pluginConfig: {role: reader}
---
apiVersion: extensions.istio.io/v1alpha1
kind: WasmPlugin
metadata: {name: idempotency, namespace: shop, labels: {idempotency-part: filter}}
spec:
  selector: {matchLabels: {app: orders}}
  match:
  - mode: SERVER
    ports:
    - number: 8080
  url: "oci://registry.example.com/envoy-idempotency:0.1.0"
  phase: STATS
  priority: -101
  failStrategy: FAIL_RELOAD
  vmConfig:
    env:
    - name: IDEMPOTENCY_RECORD_KEY
      valueFrom: HOST
    - name: IDEMPOTENCY_REDIS_PASSWORD
      valueFrom: HOST
  pluginConfig:
    forward: {cluster: idempotency_origin, timeout: "24h"}
    namespace: idempotency-orders
    protection: {keys: [{env: IDEMPOTENCY_RECORD_KEY, id: "1"}], mode: encrypt}
    send_ids: true
    store:
      redis:
        cluster: idempotency_store
        password_env: IDEMPOTENCY_REDIS_PASSWORD
        topology: single
        username: idempotency
