# Idempotency keys on a Redis Cluster (7 or later), shared by any number of Envoys.
# For a login, TLS or replicas, give this file to `idemctl add --update`.
#
#   client -> public listener (filter) -> origin listener -> service
#                                      -> store listener (bridge, tunnel) -> Redis Cluster
#
# `idemctl add` wrote the listeners and clusters named idempotency_*, and `idemctl check` compares
# them with what it would write. The origin lets a keyed request finish when its client hangs up.
# Never give the store's listener a port, and let no route lead to its cluster: it is an open door.

admin:
  address: {socket_address: {address: 127.0.0.1, port_value: 9901}}

static_resources:
  listeners:
  - name: public
    address: {socket_address: {address: 127.0.0.1, port_value: 10000}}
    # Or thousands of new clients are all read before any request can finish.
    max_connections_to_accept_per_socket_event: 64
    filter_chains:
    - filters:
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: public
          use_remote_address: true
          route_config: &routes
            virtual_hosts:
            - name: service
              domains: ["*"]
              routes:
              # Keep the timeout at or above forward.timeout. Any retry policy is safe here: of
              # its retries, a keyed request keeps only those after a failed connection.
              - match: {prefix: /}
                route: {cluster: service, timeout: 60s}
          http_filters:
          # Authentication, rate limits and CORS go here, before the filter.
          - name: idempotency
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
              config:
                name: idempotency
                # Lets the filter read the body while it holds the headers back.
                allow_on_headers_stop_iteration: true
                failure_policy: FAIL_RELOAD
                vm_config:
                  vm_id: idempotency
                  runtime: envoy.wasm.runtime.v8
                  code: {local: {filename: dist/idempotency.wasm}}
                configuration:
                  "@type": type.googleapis.com/google.protobuf.StringValue
                  value: |
                    {
                      "store": {"redis": {"cluster": "idempotency_store", "topology": "cluster", "seed_host": "127.0.0.1"}},
                      "send_ids": true,
                      "forward": {"cluster": "idempotency_origin", "timeout": "60s"}
                    }
          - name: envoy.filters.http.router
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
          access_log:
          - name: envoy.access_loggers.stdout
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StdoutAccessLog
              log_format:
                text_format_source:
                  inline_string: >
                    [%START_TIME%] %REQ(:METHOD)% %PATH(NQ)% %RESPONSE_CODE% %RESPONSE_FLAGS% %DURATION%ms
                    outcome=%FILTER_STATE(wasm.idempotency.outcome:PLAIN)%
                    record=%FILTER_STATE(wasm.idempotency.record:PLAIN)%
  - name: idempotency_origin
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
          - name: envoy.filters.http.router
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
          local_reply_config:
            mappers:
            - filter: {not_health_check_filter: {}}
              headers_to_add:
              - header: {key: idempotency-proxy-flags, value: "%RESPONSE_FLAGS%"}
              - header:
                  key: idempotency-proxy-attempts
                  value: "%UPSTREAM_REQUEST_ATTEMPT_COUNT%"
          route_config: *routes
  - name: idempotency_store
    internal_listener: {}
    filter_chains:
    - filters:
      - name: idempotency_bridge
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.wasm.v3.Wasm
          config:
            name: idempotency_bridge
            failure_policy: FAIL_RELOAD
            vm_config:
              vm_id: idempotency_bridge
              runtime: envoy.wasm.runtime.v8
              code: {local: {filename: dist/idempotency.wasm}}
            configuration:
              "@type": type.googleapis.com/google.protobuf.StringValue
              value: "{\"role\": \"bridge\"}"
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
            - name: nodes
              domains: ["*"]
              routes:
              - match: {connect_matcher: {}}
                route:
                  cluster: idempotency_redis_nodes
                  upgrade_configs:
                  - upgrade_type: CONNECT
                    connect_config: {}
          http_filters:
          - name: envoy.filters.http.dynamic_forward_proxy
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.dynamic_forward_proxy.v3.FilterConfig
              dns_cache_config:
                name: idempotency_redis_nodes
                dns_lookup_family: V4_PREFERRED
                dns_refresh_rate: 1s
                dns_min_refresh_rate: 1s
          - name: envoy.filters.http.router
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
  - name: service
    type: STRICT_DNS
    dns_lookup_family: V4_PREFERRED
    # Responses in transit are outside memory_budget. The default lets each hold 1 MiB here.
    per_connection_buffer_limit_bytes: 32768
    # Envoy's default of 1024 would refuse requests long before the filter's memory_budget does.
    circuit_breakers:
      thresholds: [{max_connections: 65536, max_pending_requests: 65536, max_requests: 65536}]
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        explicit_http_config: {http_protocol_options: {}}
        # Keep this under the service's keep-alive time (gunicorn: 2 s). A request that is written
        # to a connection as the service closes it has an unknown outcome.
        common_http_protocol_options: {idle_timeout: 1s}
    load_assignment:
      cluster_name: service
      endpoints:
      - lb_endpoints:
        - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8080}}}
  - name: idempotency_origin
    circuit_breakers:
      thresholds:
      - max_connections: 65536
        max_pending_requests: 65536
        max_requests: 65536
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        explicit_http_config: {http_protocol_options: {}}
        common_http_protocol_options: {max_headers_count: 200, max_response_headers_kb: 160}
    load_assignment:
      cluster_name: idempotency_origin
      endpoints:
      - lb_endpoints:
        - endpoint:
            address: {envoy_internal_address: {server_listener_name: idempotency_origin}}
  - name: idempotency_store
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
        common_http_protocol_options: {idle_timeout: 30s}
    load_assignment:
      cluster_name: idempotency_store
      endpoints:
      - lb_endpoints:
        - endpoint:
            address: {envoy_internal_address: {server_listener_name: idempotency_store}}
  - name: idempotency_redis
    cluster_type:
      name: envoy.cluster.dns
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.clusters.dns.v3.DnsCluster
        dns_lookup_family: V4_PREFERRED
        dns_refresh_rate: 1s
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
        - endpoint: {address: {socket_address: {address: "127.0.0.1", port_value: 7000}}}
        - endpoint: {address: {socket_address: {address: "127.0.0.1", port_value: 7001}}}
        - endpoint: {address: {socket_address: {address: "127.0.0.1", port_value: 7002}}}
  - name: idempotency_redis_nodes
    lb_policy: CLUSTER_PROVIDED
    connect_timeout: 0.9s
    circuit_breakers:
      thresholds:
      - max_connections: 65536
        max_pending_requests: 65536
        max_requests: 65536
    cluster_type:
      name: envoy.clusters.dynamic_forward_proxy
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.clusters.dynamic_forward_proxy.v3.ClusterConfig
        dns_cache_config:
          name: idempotency_redis_nodes
          dns_lookup_family: V4_PREFERRED
          dns_refresh_rate: 1s
          dns_min_refresh_rate: 1s
bootstrap_extensions:
- name: envoy.bootstrap.internal_listener
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.bootstrap.internal_listener.v3.InternalListener
