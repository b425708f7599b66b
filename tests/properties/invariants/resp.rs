use envoy_idempotency::wire::resp::{Malformed, Reader, ReplyCounter};
use idempotency_core::store::redis::{RedisValue, Script, interpret};
use idempotency_core::store::{Answer, Command, Write};
use redis::Value;

fn count(bytes: &[u8], chunk_size: usize) -> Result<(usize, bool), Malformed> {
    let mut counter = ReplyCounter::default();
    let counts = bytes
        .chunks(chunk_size)
        .map(|chunk| counter.feed(chunk.len(), |range| &chunk[range]));
    Ok((counts.sum::<Result<_, _>>()?, counter.is_between_replies()))
}

/// The reader agrees with the `redis` crate and with the counter, however the bytes are split.
pub fn check(data: &[u8]) {
    let (mut reader, mut replies, mut read) = (Reader::new(data), 0, 0);
    while let Ok(reply) = reader.read() {
        let bytes = &data[read..data.len() - reader.rest.len()];
        (replies, read) = (replies + 1, read + bytes.len());
        let theirs = || redis::parse_redis_value(bytes).unwrap();
        let first_line = bytes[1..].split(|byte| *byte == b'\r').next().unwrap();
        let first_line = String::from_utf8_lossy(first_line);
        match &reply {
            RedisValue::Nil => assert_eq!(theirs(), Value::Nil),
            RedisValue::Bytes(value) => assert_eq!(theirs(), Value::BulkString(value.clone())),
            RedisValue::Status => assert_eq!(bytes[0], b'+'),
            RedisValue::Integer(number) => assert_eq!(first_line.parse(), Ok(*number)),
            RedisValue::Error(text) => {
                assert_eq!(*text, String::from_utf8_lossy(&bytes[1..bytes.len() - 2]));
            }
            RedisValue::List(elements) => assert_eq!(first_line.parse(), Ok(elements.len())),
        }
        only_one_reply_wins_a_claim(&reply);
    }
    assert_eq!(count(&data[..read], usize::MAX), Ok((replies, true)));
    for chunk_size in [1, 2, 7] {
        assert_eq!(count(data, chunk_size), count(data, usize::MAX));
    }
}

fn only_one_reply_wins_a_claim(reply: &RedisValue) {
    let write = Write::new(Vec::new(), 1);
    let wins = |command| interpret(&command, Script::ByHash, reply.clone()) == Ok(Answer::Written);
    assert_eq!(
        wins(Command::Create(write.clone())),
        *reply == RedisValue::Nil
    );
    assert_eq!(
        wins(Command::Swap(write, None)),
        *reply == RedisValue::Bytes(b"W".into())
    );
    assert!(!wins(Command::Read));
}
