//! RESP, and proxy-wasm's encoding of a map.

use envoy_idempotency::wire::pairs;
use envoy_idempotency::wire::resp::{self, Reader, ReplyCounter};
use idempotency_core::store::redis::RedisValue;
use proptest::collection::vec;
use proptest::prelude::*;
use redis::Value;

use crate::{bytes, damaged, invariants, seeded};

pub fn reply() -> impl Strategy<Value = Vec<u8>> {
    let bulk =
        |value: Vec<u8>| [format!("${}\r\n", value.len()).as_bytes(), &value, b"\r\n"].concat();
    prop_oneof![
        Just(b"$-1\r\n".to_vec()),
        bytes(40).prop_map(bulk),
        "[AWR]|F[0-9]{1,20} .{0,9}".prop_map(move |text| bulk(text.into())),
        any::<i64>().prop_map(|number| format!(":{number}\r\n").into()),
        "\\+[a-z ]{0,9}|-(ERR|NOSCRIPT|WRONGTYPE|upstream) [a-z]{1,9}"
            .prop_map(|line| (line + "\r\n").into()),
    ]
}

fn map() -> impl Strategy<Value = Vec<u8>> {
    bytes(8).prop_recursive(3, 12, 4, |value| {
        vec((bytes(4), value), 0..4)
            .prop_map(|lines| pairs::encode(lines.iter().map(|it| (&it.0[..], &it.1[..]))))
    })
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_command_is_written_as_the_redis_crate_writes_it(arguments in vec(bytes(30), 1..8)) {
        let arguments: Vec<&[u8]> = arguments.iter().map(Vec::as_slice).collect();
        let mut ours = Vec::new();
        resp::write_command(&mut ours, &arguments);
        prop_assert_eq!(ours, redis::Cmd::new().arg(&arguments).get_packed_command());
    }

    #[test]
    fn a_reply_is_read_as_the_redis_crate_reads_it_and_no_prefix_is_a_reply(bytes in reply()) {
        let mut reader = Reader::new(&bytes);
        match (reader.read().unwrap(), redis::parse_redis_value(&bytes).unwrap()) {
            (RedisValue::Nil, Value::Nil) | (RedisValue::Status, Value::SimpleString(_)) => {}
            (RedisValue::Bytes(ours), Value::BulkString(theirs)) => prop_assert_eq!(ours, theirs),
            (RedisValue::Integer(ours), Value::Int(theirs)) => prop_assert_eq!(ours, theirs),
            (RedisValue::Error(ours), Value::ServerError(theirs)) => prop_assert!(ours.starts_with(theirs.code())),
            pair => prop_assert!(false, "{pair:?}"),
        }
        prop_assert!(reader.rest.is_empty());
        prop_assert!((0..bytes.len()).all(|end| Reader::new(&bytes[..end]).read().is_err()));
    }

    #[test]
    fn damaged_replies_are_read_safely(data in damaged(vec(reply(), 0..5).prop_map(|it| it.concat()))) {
        invariants::resp::check(&data);
    }

    #[test]
    fn a_map_survives_a_round_trip(lines in vec((bytes(10), bytes(20)), 0..6)) {
        let encoded = pairs::encode(lines.iter().map(|it| (&it.0[..], &it.1[..])));
        prop_assert_eq!(pairs::decode(encoded), Some(lines.into_iter().collect()));
    }

    #[test]
    fn damaged_maps_are_read_safely(data in damaged(map())) {
        invariants::pairs::check(&data);
    }
}

#[test]
fn a_reply_cannot_make_the_reader_recurse_or_hold_much() {
    let count = |bytes: &[u8]| ReplyCounter::default().feed(bytes.len(), |range| &bytes[range]);
    let endless_line = [b"+", &[b'a'; 5000][..]].concat();
    for bytes in [
        &b"*18446744073709551615\r\n".repeat(2),
        &b"$18446744073709551615\r\n"[..],
        &endless_line,
    ] {
        assert!(Reader::new(bytes).read().is_err());
        assert!(count(bytes).is_err());
    }
    let mut deep = b"*1\r\n".repeat(100_000);
    assert!(Reader::new(&deep).read().is_err());
    assert_eq!(count(&deep), Ok(0));
    deep.extend(b":1\r\n");
    assert!(Reader::new(&deep).read().is_err());
    assert_eq!(count(&deep), Ok(1));
}

#[test]
fn a_map_cannot_claim_more_than_its_bytes_or_nest_without_bound() {
    assert_eq!(pairs::decode(vec![0xFF; 64]), None);
    let nest = |inner: Vec<u8>, _| pairs::encode([(&b""[..], &inner[..])].into_iter());
    let deep = (0..10_000).fold(Vec::new(), nest);
    assert_eq!(pairs::value(&deep).encode(), deep);
}
