//! The bridge's framing. Envoy may hand it any split of the bytes.

use envoy_idempotency::wire::bridge::Bridge;
use envoy_idempotency::wire::store_calls::{COMMANDS_HEADER, NODE_HEADER};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::codecs::reply;
use crate::invariants::bridge::{CONNECTED, DIVIDER, check, pass_replies, pass_request};
use crate::{bytes, damaged, seeded};

const NODE: &str = "redis:6379";
const CONNECT: &[u8] = b"CONNECT redis:6379 HTTP/1.1\r\nhost: redis:6379\r\n\r\n";

/// A bridge whose tunnel is open, after one whole call.
fn connected() -> Bridge {
    let mut bridge = Bridge::default();
    pass_request(&mut bridge, [&request(b"*", 1)[..]]).unwrap();
    pass_replies(&mut bridge, [CONNECTED, b"$-1\r\n"]).unwrap();
    bridge
}

fn request(body: &[u8], commands: usize) -> Vec<u8> {
    let size = body.len();
    let head = format!(
        "POST / HTTP/1.1\r\n{NODE_HEADER}: {NODE}\r\n{COMMANDS_HEADER}: {commands}\r\n\
         content-length: {size}\r\n\r\n"
    );
    [head.as_bytes(), body].concat()
}

fn cut(bytes: &[u8], mut places: Vec<usize>) -> Vec<&[u8]> {
    places.extend([0, bytes.len()]);
    places.sort();
    places.windows(2).map(|it| &bytes[it[0]..it[1]]).collect()
}

/// A request's body, and its replies.
fn call() -> impl Strategy<Value = (Vec<u8>, Vec<Vec<u8>>)> {
    (
        bytes(60).prop_map(|body| [b"*", &body[..]].concat()),
        vec(reply(), 1..5),
    )
}

/// What the bridge does next depends only on its state, so two cuts reach every step of any split.
#[test]
fn every_split_of_a_request_opens_the_tunnel_and_passes_exactly_its_body() {
    let body = b"*1\r\n$4\r\n\r\n\r\n\r\n";
    let (bytes, expected) = (request(body, 1), [CONNECT, body].concat());
    let state_after = |chunks: &[&[u8]]| {
        let mut bridge = Bridge::default();
        let passed = pass_request(&mut bridge, chunks.iter().copied()).unwrap();
        (format!("{bridge:?}"), passed)
    };
    for second in 0..=bytes.len() {
        for first in 0..=second {
            let chunks = cut(&bytes, vec![first, second]);
            assert_eq!(state_after(&chunks[..2]), state_after(&[&bytes[..second]]));
            assert_eq!(
                state_after(&chunks).1,
                expected,
                "cut at {first} and {second}"
            );
        }
    }
}

#[test]
fn every_split_of_some_replies_makes_one_whole_response() {
    let (bytes, replies) = (request(b"*", 2), b"$2\r\n\r\n\r\n$-1\r\n");
    for split in 0..1 << replies.len() {
        let places = (0..replies.len()).filter(|place| split >> place & 1 == 1);
        let mut bridge = connected();
        pass_request(&mut bridge, [&bytes[..]]).unwrap();
        let response = pass_replies(&mut bridge, cut(replies, places.collect()));
        assert_eq!(response, Ok((replies.to_vec(), true)), "split {split:b}");
    }
}

#[test]
fn a_large_record_is_framed_without_being_read() {
    let record = [b"$100000\r\n", &[b'\n'; 100_000][..], b"\r\n"].concat();
    let replies = [&record[..], b"$-1\r\n", &record].concat();
    let (mut bridge, mut read) = (connected(), 0);
    pass_request(&mut bridge, [&request(b"*", 3)[..]]).unwrap();
    let framing = bridge.on_replies(replies.len(), |range| {
        read += range.len();
        &replies[range]
    });
    assert_eq!(framing.unwrap().after, b"\r\n0\r\n\r\n");
    assert!(read < 10_000, "read {read} bytes");
}

#[test]
fn a_request_that_envoy_routed_is_refused_under_any_split() {
    let callout = String::from_utf8(request(b"*", 1)).unwrap();
    for name in ["x-forwarded-proto", "X-Forwarded-Proto"] {
        let routed = callout.replacen("\r\n", &format!("\r\n{name}: http\r\n"), 1);
        for size in 1..=routed.len() {
            let pass =
                |text: &str| pass_request(&mut Bridge::default(), text.as_bytes().chunks(size));
            assert_eq!(pass(&callout), Ok([CONNECT, b"*"].concat()));
            assert!(pass(&routed).is_err(), "{name} in chunks of {size}");
        }
    }
}

#[test]
fn a_request_that_names_no_server_or_another_is_refused() {
    let callout = String::from_utf8(request(b"*", 1)).unwrap();
    let unnamed = callout.replace(NODE_HEADER, "other");
    assert!(pass_request(&mut Bridge::default(), [unnamed.as_bytes()]).is_err());
    let elsewhere = callout.replace(NODE, "other:6379");
    assert!(pass_request(&mut connected(), [elsewhere.as_bytes()]).is_err());
}

#[test]
fn an_endless_head_is_refused() {
    let head = [b"POST /", &[b'a'; 9000][..]].concat();
    for size in [100, head.len()] {
        assert!(pass_request(&mut Bridge::default(), head.chunks(size)).is_err());
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn calls_on_one_connection_stay_apart(calls in vec((call(), vec(any::<Index>(), 0..8)), 1..4)) {
        let mut bridge = connected();
        for ((body, replies), places) in calls {
            let places = |bytes: &[u8]| places.iter().map(|it| it.index(bytes.len() + 1)).collect();
            let (request, replies) = (request(&body, replies.len()), replies.concat());
            prop_assert_eq!(pass_request(&mut bridge, cut(&request, places(&request))), Ok(body));
            let response = pass_replies(&mut bridge, cut(&replies, places(&replies)));
            prop_assert_eq!(response, Ok((replies, true)));
        }
        prop_assert!(pass_replies(&mut bridge, [&b"$-1\r\n"[..]]).is_err(), "a reply that nobody asked for");
    }

    #[test]
    fn damaged_calls_fare_the_same_under_any_split(data in damaged(call().prop_map(|(body, replies)| {
        [request(&body, replies.len()), vec![DIVIDER], replies.concat()].concat()
    }))) {
        check(&data);
    }
}
