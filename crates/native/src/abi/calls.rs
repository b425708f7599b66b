//! The functions that Envoy exports, without their common prefix. An enum is a `u32`.

use super::{Bytes, Line, Pointer};

macro_rules! declare {
    ($($name:ident($($parameter:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        unsafe extern "C" {$(
            #[link_name = concat!("envoy_dynamic_module_callback_", stringify!($name))]
            pub fn $name($($parameter: $type),*) $(-> $result)?;
        )*}
    };
}

declare! {
    log(level: u32, line: Bytes);

    http_filter_config_define_counter(config: Pointer, name: Bytes, labels: *const Bytes, count: usize, id: &mut usize) -> u32;
    http_filter_config_define_gauge(config: Pointer, name: Bytes, labels: *const Bytes, count: usize, id: &mut usize) -> u32;
    http_filter_config_define_histogram(config: Pointer, name: Bytes, labels: *const Bytes, count: usize, id: &mut usize) -> u32;
    http_filter_config_increment_counter(config: Pointer, id: usize, labels: *const Bytes, count: usize, value: u64) -> u32;
    http_filter_config_increment_gauge(config: Pointer, id: usize, labels: *const Bytes, count: usize, value: u64) -> u32;
    http_filter_config_decrement_gauge(config: Pointer, id: usize, labels: *const Bytes, count: usize, value: u64) -> u32;
    http_filter_config_set_gauge(config: Pointer, id: usize, labels: *const Bytes, count: usize, value: u64) -> u32;
    http_filter_record_histogram_value(filter: Pointer, id: usize, labels: *const Bytes, count: usize, value: u64) -> u32;

    http_get_headers_size(filter: Pointer, map: u32) -> usize;
    http_get_headers(filter: Pointer, map: u32, lines: *mut Line) -> bool;
    http_set_header(filter: Pointer, map: u32, name: Bytes, value: Bytes) -> bool;
    http_get_body_size(filter: Pointer, body: u32) -> usize;
    http_get_body_chunks_size(filter: Pointer, body: u32) -> usize;
    http_get_body_chunks(filter: Pointer, body: u32, pieces: *mut Bytes) -> bool;
    http_drain_body(filter: Pointer, body: u32, size: usize) -> bool;
    http_append_body(filter: Pointer, body: u32, bytes: Bytes) -> bool;
    http_received_buffered_request_body(filter: Pointer) -> bool;
    http_received_buffered_response_body(filter: Pointer) -> bool;
    http_get_buffer_limit(filter: Pointer) -> u64;
    http_set_buffer_limit(filter: Pointer, limit: u64);
    http_send_response_headers(filter: Pointer, lines: *const Line, count: usize, end: bool);
    http_send_response_data(filter: Pointer, bytes: Bytes, end: bool);
    http_send_response_trailers(filter: Pointer, lines: *const Line, count: usize);
    http_send_response(filter: Pointer, status: u32, lines: *const Line, count: usize, body: Bytes, details: Bytes);
    http_filter_continue_decoding(filter: Pointer);
    http_filter_continue_encoding(filter: Pointer);
    http_filter_reset_stream(filter: Pointer, reason: u32, details: Bytes);
    http_filter_http_callout(filter: Pointer, id: &mut u64, cluster: Bytes, lines: *const Line, count: usize, body: Bytes, timeout: u64) -> u32;
    http_filter_get_attribute_string(filter: Pointer, attribute: u32, value: &mut Bytes) -> bool;
    http_filter_get_attribute_int(filter: Pointer, attribute: u32, value: &mut u64) -> bool;
    http_filter_get_attribute_bool(filter: Pointer, attribute: u32, value: &mut bool) -> bool;
    http_get_cluster_name(filter: Pointer, name: &mut Bytes) -> bool;
    http_get_metadata_keys_count(filter: Pointer, source: u32, namespace: Bytes) -> usize;
    http_get_metadata_keys(filter: Pointer, source: u32, namespace: Bytes, keys: *mut Bytes) -> bool;
    http_get_metadata_string(filter: Pointer, source: u32, namespace: Bytes, key: Bytes, value: &mut Bytes) -> bool;
    http_get_filter_state_typed(filter: Pointer, name: Bytes, value: &mut Bytes) -> bool;
    http_set_filter_state_bytes(filter: Pointer, name: Bytes, value: Bytes) -> bool;
    http_get_active_span(filter: Pointer) -> Pointer;
    http_span_set_tag(span: Pointer, name: Bytes, value: Bytes);
    http_filter_scheduler_new(filter: Pointer) -> Pointer;
    http_filter_scheduler_commit(scheduler: Pointer, event: u64);
    http_filter_scheduler_delete(scheduler: Pointer);

    network_filter_get_connection_id(filter: Pointer) -> u64;
    network_filter_enable_half_close(filter: Pointer, enabled: bool);
    network_filter_read_disable(filter: Pointer, disabled: bool) -> u32;
    network_filter_close(filter: Pointer, kind: u32);
    network_filter_get_read_buffer_chunks_size(filter: Pointer) -> usize;
    network_filter_get_read_buffer_chunks(filter: Pointer, pieces: *mut Bytes) -> bool;
    network_filter_drain_read_buffer(filter: Pointer, size: usize) -> bool;
    network_filter_append_read_buffer(filter: Pointer, bytes: Bytes) -> bool;
    network_filter_inject_read_data(filter: Pointer, bytes: Bytes, end: bool);
    network_filter_get_write_buffer_chunks_size(filter: Pointer) -> usize;
    network_filter_get_write_buffer_chunks(filter: Pointer, pieces: *mut Bytes) -> bool;
    network_filter_drain_write_buffer(filter: Pointer, size: usize) -> bool;
    network_filter_scheduler_new(filter: Pointer) -> Pointer;
    network_filter_scheduler_commit(scheduler: Pointer, event: u64);
    network_filter_scheduler_delete(scheduler: Pointer);
}
