# The native module, for Envoy 1.39 or later, on one Redis (7 or later).
#
#   client -> guard -> filter -> service
#                             -> Redis

admin:
  address: {socket_address: {address: 127.0.0.1, port_value: 9901}}

layered_runtime:
  layers:
  # Gives the metrics the Prometheus names that the dashboard and the alerts expect.
  - name: idempotency
    static_layer: {envoy.reloadable_features.dynamic_modules_strip_custom_stat_prefix: true}
  - name: admin
    admin_layer: {}

static_resources:
  listeners:
  - name: public
    address: {socket_address: {address: 127.0.0.1, port_value: 10000}}
    # Or thousands of new clients are all read before any request can finish.
    max_connections_to_accept_per_socket_event: 64
    filter_chains:
    # Lets the guard hide a TCP reset too. On a listener with TLS, that socket takes its place.
    - transport_socket:
        name: idempotency_guard
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.transport_sockets.dynamic_modules.v3.DynamicModuleTransportSocket
          dynamic_module_config: {module: {local: {filename: dist/libidempotency.so}}}
          transport_socket_name: idempotency_guard
      filters:
      # Keeps a keyed request running when its client hangs up.
      - name: idempotency_guard
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.dynamic_modules.v3.DynamicModuleNetworkFilter
          dynamic_module_config: {module: {local: {filename: dist/libidempotency.so}}}
          filter_name: idempotency_guard
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: public
          use_remote_address: true
          route_config:
            virtual_hosts:
            - name: service
              domains: ["*"]
              routes:
              # Any retry policy is safe here, since a keyed request gets one attempt. To keep its
              # safe retries, such as connect-failure, run `idemctl add --native --update`.
              - match: {prefix: /}
                route: {cluster: service, timeout: 60s}
          http_filters:
          # Authentication, rate limits and CORS go here, before the filter.
          - name: idempotency
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.dynamic_modules.v3.DynamicModuleFilter
              dynamic_module_config: {module: {local: {filename: dist/libidempotency.so}}}
              filter_name: idempotency
              filter_config:
                "@type": type.googleapis.com/google.protobuf.StringValue
                value: |
                  {
                    "store": {"redis": {"url": "redis://127.0.0.1:6379"}},
                    "send_ids": true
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

  clusters:
  - name: service
    type: STRICT_DNS
    dns_lookup_family: V4_PREFERRED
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
