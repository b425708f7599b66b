use super::frames::cancel;
use super::*;

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = &(payload.len() as u32).to_be_bytes()[1..];
    [length, &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

fn request(stream: u32) -> Vec<u8> {
    frame(1, 5, stream, b"head")
}

fn read(guard: &mut Guard, bytes: &[u8]) -> Vec<u8> {
    let edited = guard.on_read(0, [bytes].into_iter());
    edited.unwrap_or_else(|| bytes.into())
}

/// Streams 1 and 3 are open, and 1 is pinned.
fn pinned(limit: u8) -> Guard {
    let mut guard = Guard::default();
    read(&mut guard, &[PREFACE, &request(1), &request(3)].concat());
    let settings = frame(4, 0, 0, &[0, 1, 0, 0, 0, 0, 0, 3, 0, 0, 0, limit]);
    guard.on_write(settings.chunks(5));
    assert_eq!(guard.take_opened(), [1, 3]);
    guard.pin(&[1]);
    guard
}

#[test]
fn http1_is_not_read_while_a_request_is_pinned() {
    let mut guard = Guard::default();
    for piece in [&b"P"[..], b"OST / HTTP/1.1\r\n"] {
        assert_eq!(guard.on_read(0, [piece].into_iter()), None);
    }
    guard.pin(&[]);
    assert!(guard.is_http1() && guard.posture().stops_reading && guard.posture().stays_open);
    guard.unpin(&[]);
    assert_eq!(guard.posture(), Posture::default());
}

#[test]
fn http1_is_read_throughout_if_a_reset_ends_only_its_input() {
    let mut guard = Guard {
        resets_are_ends: true,
        ..Guard::default()
    };
    read(&mut guard, b"POST");
    guard.pin(&[]);
    guard.on_end_of_input();
    let stays_open = Posture {
        stays_open: true,
        ..Posture::default()
    };
    assert_eq!(guard.posture(), stays_open);
    guard.unpin(&[]);
    assert!(guard.posture().closes);
}

#[test]
fn http1_is_read_again_once_its_response_streams() {
    let mut guard = Guard::default();
    read(&mut guard, b"POST");
    for _ in 0..2 {
        guard.pin(&[]);
        assert!(guard.posture().stops_reading);
        guard.start_stream();
        assert!(!guard.posture().stops_reading && guard.posture().stays_open);
        guard.unpin(&[]);
    }
}

#[test]
fn a_stream_is_opened_by_the_last_byte_of_its_headers() {
    let headers = [frame(1, 0, 5, b"he"), frame(9, 4, 5, b"ad")].concat();
    for split in 1..headers.len() {
        let mut guard = pinned(100);
        read(&mut guard, &headers[..split]);
        assert!(guard.take_opened().is_empty());
        read(&mut guard, &headers[split..]);
        assert_eq!(guard.take_opened(), [5]);
    }
}

#[test]
fn an_interim_response_goes_only_where_it_can_do_no_harm() {
    let mut guard = pinned(100);
    let expected = frame(1, 4, 3, b"\x08\x03100");
    assert_eq!(guard.interim_response(&[3]), Some(expected));
    assert_eq!(guard.interim_response(&[1, 3]), None);
    read(&mut guard, &frame(4, 0, 0, &[0, 1, 0, 0, 0, 0]));
    assert_eq!(guard.interim_response(&[3]), None);

    let mut guard = pinned(100);
    guard.on_write([&frame(0, 0, 1, b"data")[..10]].into_iter());
    assert_eq!((guard.interim_response(&[3]), guard.probe()), (None, None));
}

#[test]
fn only_a_pinned_streams_cancel_is_held_however_it_is_split() {
    let lookalike = frame(0, 0, 3, &cancel(1));
    let input = [&cancel(1)[..], &lookalike, &cancel(3)].concat();
    for size in 1..=input.len() {
        let mut guard = pinned(100);
        let passed = input.chunks(size).flat_map(|piece| read(&mut guard, piece));
        assert_eq!(passed.collect::<Vec<_>>(), input[RESET..]);
        assert!(!guard.has_input());
        guard.unpin(&[1]);
        assert_eq!(guard.take_input(0), cancel(1));
    }
}

#[test]
fn a_held_cancel_never_lands_inside_a_frame_or_a_header_block() {
    let mut guard = pinned(100);
    let (start, end) = (frame(1, 0, 5, b"he"), frame(9, 4, 5, b"ad"));
    read(&mut guard, &[&cancel(1)[..], &start, &end[..10]].concat());
    guard.unpin(&[1]);
    assert_eq!(guard.take_input(0), b"");
    assert_eq!(read(&mut guard, b"d"), [&b"d"[..], &cancel(1)].concat());
}

#[test]
fn a_flood_of_cancels_reaches_the_proxy() {
    let passed = read(&mut pinned(100), &cancel(1).repeat(100));
    assert_eq!(passed, cancel(1).repeat(100 - usize::from(MAX_CANCELS)));
}

#[test]
fn a_stream_in_a_cancelled_ones_place_waits_for_any_to_end() {
    let mut guard = pinned(2);
    let input = [&cancel(1)[..], &request(5)].concat();
    assert_eq!(read(&mut guard, &input), b"");
    assert!(guard.posture().stops_reading);
    guard.on_write([&frame(0, 1, 3, b"")[..]].into_iter());
    assert_eq!(guard.take_input(1), request(5));
    assert!(!guard.posture().stops_reading);
}

#[test]
fn a_cancelled_stream_gives_way_in_the_end() {
    let mut guard = pinned(2);
    let input = [&cancel(1)[..], &request(5)].concat();
    read(&mut guard, &input);
    assert_eq!(guard.take_input(MAX_STALL - 1), b"");
    assert_eq!(guard.take_input(MAX_STALL), input);
    guard.unpin(&[1]);
    assert_eq!(guard.take_input(MAX_STALL), b"");
}

#[test]
fn a_hang_up_ends_the_other_streams_at_once_and_the_connection_later() {
    let mut guard = pinned(100);
    guard.on_end_of_input();
    assert_eq!(guard.take_input(0), cancel(3));
    assert!(!guard.posture().closes);
    guard.unpin(&[1]);
    assert!(guard.posture().closes);
}

#[test]
fn a_request_is_matched_to_every_stream_that_it_could_be_on() {
    assert_eq!(candidates(&[1, 3, 5], 3, 1), [3]);
    assert_eq!(candidates(&[1, 3, 5], 2, 1), [3, 5]);
    assert_eq!(candidates(&[1, 3], 4, 3), [1, 3]);
}
