//! The functions that Envoy gives a module, and the numbers that they take.

pub const OK: u32 = 0;
pub const NOT_FOUND: u32 = 1;
pub const BAD_ARGUMENT: u32 = 2;
pub const VERSION_MISMATCH: u32 = 8;

/// What a hook tells Envoy.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Action {
    Continue = 0,
    /// Envoy keeps any body meanwhile, and answers 413 if that passes its buffer limit.
    Pause = 1,
    /// Only for a body: pause, and drop this piece.
    Discard = 3,
}

#[derive(Clone, Copy)]
#[repr(u32)]
pub enum MapType {
    HttpRequestHeaders = 0,
    HttpResponseHeaders = 2,
    HttpResponseTrailers = 3,
    CalloutHeaders = 6,
    CalloutTrailers = 7,
}

#[derive(Clone, Copy)]
#[repr(u32)]
pub enum BufferType {
    HttpRequestBody = 0,
    HttpResponseBody = 1,
    DownstreamData = 2,
    UpstreamData = 3,
    CalloutBody = 4,
    PluginConfiguration = 7,
}

#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
pub enum StreamType {
    HttpRequest = 0,
    HttpResponse = 1,
    Downstream = 2,
}

#[derive(Clone, Copy)]
#[repr(u32)]
pub enum LogLevel {
    Info = 2,
    Warn = 3,
    Error = 4,
}

/// Where the host puts a pointer to the bytes that it hands back.
pub type OutPtr = *mut *mut u8;

#[link(wasm_import_module = "env")]
unsafe extern "C" {
    pub fn proxy_get_header_map_pairs(map: MapType, data: OutPtr, size: *mut usize) -> u32;
    pub fn proxy_set_header_map_pairs(map: MapType, data: *const u8, size: usize) -> u32;
    pub fn proxy_add_header_map_value(
        map: MapType,
        name: *const u8,
        name_size: usize,
        value: *const u8,
        size: usize,
    ) -> u32;
    pub fn proxy_remove_header_map_value(map: MapType, name: *const u8, name_size: usize) -> u32;
    pub fn proxy_get_buffer_bytes(
        buffer: BufferType,
        start: usize,
        most: usize,
        data: OutPtr,
        size: *mut usize,
    ) -> u32;
    pub fn proxy_set_buffer_bytes(
        buffer: BufferType,
        start: usize,
        replaced: usize,
        data: *const u8,
        size: usize,
    ) -> u32;
    pub fn proxy_get_property(
        path: *const u8,
        path_size: usize,
        data: OutPtr,
        size: *mut usize,
    ) -> u32;
    pub fn proxy_set_property(
        path: *const u8,
        path_size: usize,
        value: *const u8,
        size: usize,
    ) -> u32;
    pub fn proxy_dequeue_shared_queue(queue: u32, data: OutPtr, size: *mut usize) -> u32;
    pub fn proxy_register_shared_queue(name: *const u8, name_size: usize, queue: &mut u32) -> u32;
    pub fn proxy_enqueue_shared_queue(queue: u32, data: *const u8, size: usize) -> u32;
    pub fn proxy_get_shared_data(
        key: *const u8,
        key_size: usize,
        data: OutPtr,
        size: *mut usize,
        version: &mut u32,
    ) -> u32;
    pub fn proxy_set_shared_data(
        key: *const u8,
        key_size: usize,
        data: *const u8,
        size: usize,
        version: u32,
    ) -> u32;
    pub fn proxy_http_call(
        cluster: *const u8,
        cluster_size: usize,
        headers: *const u8,
        headers_size: usize,
        body: *const u8,
        body_size: usize,
        trailers: *const u8,
        trailers_size: usize,
        timeout: u32,
        token: &mut u32,
    ) -> u32;
    pub fn proxy_send_local_response(
        status: u32,
        details: *const u8,
        details_size: usize,
        body: *const u8,
        body_size: usize,
        headers: *const u8,
        headers_size: usize,
        grpc_status: i32,
    ) -> u32;
    pub fn proxy_define_metric(kind: u32, name: *const u8, name_size: usize, id: &mut u32) -> u32;
    pub fn proxy_log(level: LogLevel, line: *const u8, size: usize) -> u32;
    pub safe fn proxy_record_metric(id: u32, value: u64) -> u32;
    pub safe fn proxy_increment_metric(id: u32, change: i64) -> u32;
    pub safe fn proxy_set_tick_period_milliseconds(period: u32) -> u32;
    pub safe fn proxy_set_effective_context(context: u32) -> u32;
    pub safe fn proxy_continue_stream(stream: StreamType) -> u32;
    pub safe fn proxy_close_stream(stream: StreamType) -> u32;
    pub safe fn proxy_done() -> u32;
}

#[link(wasm_import_module = "wasi_snapshot_preview1")]
unsafe extern "C" {
    pub fn clock_time_get(clock: u32, precision: u64, nanos: *mut u64) -> u32;
}
