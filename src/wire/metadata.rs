//! Dynamic metadata, read from its protobuf. As a property it would lose its types, and Envoy
//! cannot hand over one that holds a JSON null anywhere, as a JWT's claims may.
//!
//! Inner messages are declared as bytes, so only those on the way to a value are decoded.

use bytes::Bytes;
use idempotency_core::model::{UnreadableProperty, Value};
use prost::Message;

/// As deep as protobuf reads JSON.
const MAX_DEPTH: usize = 100;

type Decoded<T> = Result<T, UnreadableProperty>;

/// `google.protobuf.Struct`. Envoy's `Metadata` has the same shape, with a member for each filter.
#[derive(Message)]
struct Members {
    #[prost(message, repeated, tag = "1")]
    members: Vec<Member>,
}

#[derive(Message)]
struct Member {
    #[prost(bytes = "bytes", tag = "1")]
    name: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    value: Bytes,
}

#[derive(Message)]
struct Elements {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    elements: Vec<Bytes>,
}

/// `google.protobuf.Value`. A null is none of these.
#[derive(Message)]
struct ProtoValue {
    #[prost(oneof = "ValueKind", tags = "2, 3, 4, 5, 6")]
    kind: Option<ValueKind>,
}

#[derive(prost::Oneof)]
enum ValueKind {
    #[prost(double, tag = "2")]
    Number(f64),
    #[prost(bytes = "bytes", tag = "3")]
    Text(Bytes),
    #[prost(bool, tag = "4")]
    Bool(bool),
    #[prost(bytes = "bytes", tag = "5")]
    Map(Bytes),
    #[prost(bytes = "bytes", tag = "6")]
    List(Bytes),
}

/// The value at `path` in a filter's metadata. A name in a list is an index.
pub fn property(metadata: &Bytes, filter: &str, path: &[&str]) -> Decoded<Option<Value>> {
    let mut kind = member(metadata.clone(), filter)?.map(ValueKind::Map);
    for name in path {
        let child = match kind {
            Some(ValueKind::Map(map)) => member(map, name)?,
            Some(ValueKind::List(list)) => {
                let mut elements = decode::<Elements>(list)?.elements.into_iter();
                name.parse().ok().and_then(|index| elements.nth(index))
            }
            _ => None,
        };
        kind = decode::<ProtoValue>(child.unwrap_or_default())?.kind;
    }
    Ok(Some(value(kind, MAX_DEPTH)?).filter(|found| *found != Value::Null))
}

fn value(kind: Option<ValueKind>, depth: usize) -> Decoded<Value> {
    let depth = depth.checked_sub(1).ok_or(UnreadableProperty)?;
    let inner = |node| value(decode::<ProtoValue>(node)?.kind, depth);
    Ok(match kind {
        None => Value::Null,
        Some(ValueKind::Number(number)) => Value::Number(number),
        Some(ValueKind::Text(text)) => Value::Text(text.into()),
        Some(ValueKind::Bool(flag)) => Value::Bool(flag),
        Some(ValueKind::Map(map)) => {
            let members = decode::<Members>(map)?.members.into_iter();
            let members = members.map(|Member { name, value }| Ok((name.into(), inner(value)?)));
            Value::Map(members.collect::<Decoded<_>>()?)
        }
        Some(ValueKind::List(list)) => {
            let elements = decode::<Elements>(list)?.elements.into_iter();
            Value::List(elements.map(inner).collect::<Decoded<_>>()?)
        }
    })
}

fn member(map: Bytes, name: &str) -> Decoded<Option<Bytes>> {
    let mut members = decode::<Members>(map)?.members.into_iter();
    Ok(members.find_map(|member| (member.name == name).then_some(member.value)))
}

fn decode<M: Message + Default>(message: Bytes) -> Decoded<M> {
    M::decode(message).map_err(|_| UnreadableProperty)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `{"f": {"a": "x", "n": null}}`
    const METADATA: &[u8] = b"\x0a\x18\x0a\x01f\x12\x13\
        \x0a\x08\x0a\x01a\x12\x03\x1a\x01x\x0a\x07\x0a\x01n\x12\x02\x08\x00";

    #[test]
    fn a_null_is_absent() {
        let get = |path| property(&METADATA.into(), "f", path).unwrap();
        let text = Value::Text("x".into());
        assert_eq!(get(&["a"]), Some(text.clone()));
        assert_eq!(get(&["n"]), None);
        let without_null = Value::Map(vec![("a".into(), text)]);
        assert_eq!(get(&[]).unwrap().encode(), without_null.encode());
    }

    #[test]
    fn a_cut_message_is_unreadable_and_an_empty_one_has_nothing() {
        let cut = |end: usize| property(&METADATA[..end].into(), "f", &[]);
        assert!((1..METADATA.len()).all(|end| cut(end).is_err()));
        assert_eq!(cut(0).unwrap(), None);
    }
}
