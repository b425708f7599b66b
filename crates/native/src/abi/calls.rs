//! The functions that Envoy exports, without their common prefix. An enum is a `u32`.

use super::{RawBytes, RawHeader, RawPointer};

macro_rules! declare {
    ($($name:ident($($parameter:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        unsafe extern "C" {$(
            #[link_name = concat!("envoy_dynamic_module_callback_", stringify!($name))]
            pub fn $name($($parameter: $type),*) $(-> $result)?;
        )*}
    };
}

declare! {
    log(level: u32, line: RawBytes);

    http_filter_config_define_counter(config: RawPointer, name: RawBytes, labels: *const RawBytes, count: usize, id: &mut usize) -> u32;
    http_filter_config_define_gauge(config: RawPointer, name: RawBytes, labels: *const RawBytes, count: usize, id: &mut usize) -> u32;
    http_filter_config_define_histogram(config: RawPointer, name: RawBytes, labels: *const RawBytes, count: usize, id: &mut usize) -> u32;
    http_filter_config_increment_counter(config: RawPointer, id: usize, labels: *const RawBytes, count: usize, value: u64) -> u32;
    http_filter_config_increment_gauge(config: RawPointer, id: usize, labels: *const RawBytes, count: usize, value: u64) -> u32;
    http_filter_config_decrement_gauge(config: RawPointer, id: usize, labels: *const RawBytes, count: usize, value: u64) -> u32;
    http_filter_config_set_gauge(config: RawPointer, id: usize, labels: *const RawBytes, count: usize, value: u64) -> u32;
    http_filter_record_histogram_value(filter: RawPointer, id: usize, labels: *const RawBytes, count: usize, value: u64) -> u32;

    http_get_headers_size(filter: RawPointer, map: u32) -> usize;
    http_get_headers(filter: RawPointer, map: u32, lines: *mut RawHeader) -> bool;
    http_set_header(filter: RawPointer, map: u32, name: RawBytes, value: RawBytes) -> bool;
    http_get_body_size(filter: RawPointer, body: u32) -> usize;
    http_get_body_chunks_size(filter: RawPointer, body: u32) -> usize;
    http_get_body_chunks(filter: RawPointer, body: u32, pieces: *mut RawBytes) -> bool;
    http_drain_body(filter: RawPointer, body: u32, size: usize) -> bool;
    http_append_body(filter: RawPointer, body: u32, bytes: RawBytes) -> bool;
    http_received_buffered_request_body(filter: RawPointer) -> bool;
    http_received_buffered_response_body(filter: RawPointer) -> bool;
    http_get_buffer_limit(filter: RawPointer) -> u64;
    http_set_buffer_limit(filter: RawPointer, limit: u64);
    http_send_response_headers(filter: RawPointer, lines: *const RawHeader, count: usize, end: bool);
    http_send_response_data(filter: RawPointer, bytes: RawBytes, end: bool);
    http_send_response_trailers(filter: RawPointer, lines: *const RawHeader, count: usize);
    http_send_response(filter: RawPointer, status: u32, lines: *const RawHeader, count: usize, body: RawBytes, details: RawBytes);
    http_filter_continue_decoding(filter: RawPointer);
    http_filter_continue_encoding(filter: RawPointer);
    http_filter_reset_stream(filter: RawPointer, reason: u32, details: RawBytes);
    http_filter_start_http_stream(filter: RawPointer, id: &mut u64, cluster: RawBytes, lines: *const RawHeader, count: usize, body: RawBytes, end: bool, timeout: u64) -> u32;
    http_filter_reset_http_stream(filter: RawPointer, id: u64);
    http_filter_get_attribute_string(filter: RawPointer, attribute: u32, value: &mut RawBytes) -> bool;
    http_filter_get_attribute_int(filter: RawPointer, attribute: u32, value: &mut u64) -> bool;
    http_filter_get_attribute_bool(filter: RawPointer, attribute: u32, value: &mut bool) -> bool;
    http_get_cluster_name(filter: RawPointer, name: &mut RawBytes) -> bool;
    http_get_metadata_keys_count(filter: RawPointer, source: u32, namespace: RawBytes) -> usize;
    http_get_metadata_keys(filter: RawPointer, source: u32, namespace: RawBytes, keys: *mut RawBytes) -> bool;
    http_get_metadata_string(filter: RawPointer, source: u32, namespace: RawBytes, key: RawBytes, value: &mut RawBytes) -> bool;
    http_get_filter_state_typed(filter: RawPointer, name: RawBytes, value: &mut RawBytes) -> bool;
    http_set_filter_state_bytes(filter: RawPointer, name: RawBytes, value: RawBytes) -> bool;
    http_get_active_span(filter: RawPointer) -> RawPointer;
    http_span_set_tag(span: RawPointer, name: RawBytes, value: RawBytes);
    http_filter_scheduler_new(filter: RawPointer) -> RawPointer;
    http_filter_scheduler_commit(scheduler: RawPointer, event: u64);
    http_filter_scheduler_delete(scheduler: RawPointer);

    network_filter_get_connection_id(filter: RawPointer) -> u64;
    network_filter_get_direct_remote_address(filter: RawPointer, address: &mut RawBytes, port: &mut u32) -> bool;
    network_filter_enable_half_close(filter: RawPointer, enabled: bool);
    network_filter_read_disable(filter: RawPointer, disabled: bool) -> u32;
    network_filter_read_enabled(filter: RawPointer) -> bool;
    network_filter_get_buffer_limit(filter: RawPointer) -> u32;
    network_filter_set_buffer_limits(filter: RawPointer, limit: u32);
    network_filter_above_high_watermark(filter: RawPointer) -> bool;
    network_filter_write(filter: RawPointer, bytes: RawBytes, end: bool);
    network_filter_close(filter: RawPointer, kind: u32);
    network_filter_get_read_buffer_chunks_size(filter: RawPointer) -> usize;
    network_filter_get_read_buffer_chunks(filter: RawPointer, pieces: *mut RawBytes) -> bool;
    network_filter_drain_read_buffer(filter: RawPointer, size: usize) -> bool;
    network_filter_append_read_buffer(filter: RawPointer, bytes: RawBytes) -> bool;
    network_filter_inject_read_data(filter: RawPointer, bytes: RawBytes, end: bool);
    network_filter_get_write_buffer_chunks_size(filter: RawPointer) -> usize;
    network_filter_get_write_buffer_chunks(filter: RawPointer, pieces: *mut RawBytes) -> bool;
    network_filter_drain_write_buffer(filter: RawPointer, size: usize) -> bool;
    network_filter_scheduler_new(filter: RawPointer) -> RawPointer;
    network_filter_scheduler_commit(scheduler: RawPointer, event: u64);
    network_filter_scheduler_delete(scheduler: RawPointer);

    transport_socket_io_read(socket: RawPointer, bytes: *mut u8, room: usize, size: &mut usize) -> u32;
    transport_socket_io_write(socket: RawPointer, bytes: *const u8, most: usize, size: &mut usize) -> u32;
    transport_socket_io_shutdown_write(socket: RawPointer);
    transport_socket_read_buffer_add(socket: RawPointer, bytes: *const u8, size: usize);
    transport_socket_should_drain_read_buffer(socket: RawPointer) -> bool;
    transport_socket_set_is_readable(socket: RawPointer);
    transport_socket_write_buffer_get_slices(socket: RawPointer, pieces: *mut RawBytes, count: &mut usize);
    transport_socket_write_buffer_drain(socket: RawPointer, size: usize);
    transport_socket_raise_event(socket: RawPointer, event: u32);
}
