//! Dynamic metadata, as protobuf.

use idempotency_core::model;
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::invariants::metadata::property;
use crate::{damaged, invariants, seeded};

fn claims() -> impl Strategy<Value = Value> {
    let object = |inner| btree_map("[ab]|sub", inner, 0..4).prop_map(|members| json!(members));
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i32>().prop_map(Value::from),
        ".{0,3}|x{120,140}".prop_map(Value::from),
    ];
    let value = leaf.prop_recursive(4, 20, 4, move |inner| {
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map(Value::from),
            object(inner)
        ]
    });
    object(value.boxed())
}

/// A length-delimited field.
fn field(number: u8, content: &[u8]) -> Vec<u8> {
    let (mut out, mut length) = (vec![number << 3 | 2], content.len());
    while length >= 0x80 {
        out.push(length as u8 | 0x80);
        length >>= 7;
    }
    [&out, &[length as u8][..], content].concat()
}

fn entry(name: &str, value: &[u8]) -> Vec<u8> {
    field(1, &[field(1, name.as_bytes()), field(2, value)].concat())
}

fn as_struct(object: &Value) -> Vec<u8> {
    let members = object.as_object().unwrap().iter();
    members
        .flat_map(|(name, value)| entry(name, &as_value(value)))
        .collect()
}

fn as_value(value: &Value) -> Vec<u8> {
    match value {
        Value::Null => vec![0x08, 0],
        Value::Number(number) => [&[0x11][..], &number.as_f64().unwrap().to_le_bytes()].concat(),
        Value::String(text) => field(3, text.as_bytes()),
        Value::Bool(flag) => vec![0x20, u8::from(*flag)],
        Value::Object(_) => field(5, &as_struct(value)),
        Value::Array(items) => {
            let items: Vec<_> = items.iter().map(|it| field(1, &as_value(it))).collect();
            field(6, &items.concat())
        }
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_path_finds_what_it_finds_in_json(claims in claims(), others in claims(), path in vec("[ab01]|sub", 0..3)) {
        let message = [entry("g", &as_struct(&others)), entry("f", &as_struct(&claims))].concat();
        let path: Vec<&str> = path.iter().map(String::as_str).collect();
        let pointer: String = path.iter().map(|name| format!("/{name}")).collect();
        let expected = claims.pointer(&pointer).filter(|it| !it.is_null());
        prop_assert_eq!(property(&message, &path).unwrap(), expected.map(model::Value::of_json));
    }

    #[test]
    fn damaged_metadata_is_read_safely(data in damaged(("(a(\\.b)?)?\n", claims()).prop_map(|(path, claims)| {
        [path.into_bytes(), entry("f", &as_struct(&claims))].concat()
    }))) {
        invariants::metadata::check(&data);
    }
}

#[test]
fn metadata_cannot_claim_more_than_its_bytes_or_nest_without_bound() {
    let endless = [&[0x0A][..], &[0xFF; 9], &[0x01]].concat();
    let deep = (0..10_000).fold(Vec::new(), |inner, _| entry("a", &field(5, &inner)));
    for message in [endless, entry("f", &deep)] {
        assert!(property(&message, &[]).is_err());
    }
}
