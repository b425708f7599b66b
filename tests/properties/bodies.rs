//! What clients send: keys, JSON and multipart forms.

use idempotency_core::model::Headers;
use idempotency_core::model::fingerprint::{self, BodyRule, Fingerprint, Ignored};
use idempotency_core::model::json::{canonical, select};
use idempotency_core::model::key::Key;
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::invariants::key::quoted;
use crate::{bytes, damaged, invariants, seeded};

fn value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<i64>().prop_map(Value::from),
        "[ab ,\\]\"\\\\é]{0,3}".prop_map(Value::from),
    ];
    leaf.prop_recursive(4, 20, 4, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map(Value::from),
            btree_map("id|a|0|a/b|\"|", inner, 0..4).prop_map(|members| json!(members)),
        ]
    })
}

/// Spaced out, with every object's members in reverse.
fn respelled(value: &Value) -> String {
    match value {
        Value::Array(items) => format!(
            "[ {}\n]",
            items.iter().map(respelled).collect::<Vec<_>>().join(" ,\t")
        ),
        Value::Object(members) => {
            let member = |(name, value)| format!("{} : {}", json!(name), respelled(value));
            format!(
                "{{\r\n{} }}",
                members
                    .iter()
                    .rev()
                    .map(member)
                    .collect::<Vec<_>>()
                    .join(" , ")
            )
        }
        scalar => scalar.to_string(),
    }
}

/// JSON as no serializer writes it: repeated names, several spellings of one name or number, halves
/// of surrogate pairs, bytes that are not UTF-8, a byte order mark, and nesting around the limit.
fn odd_json() -> impl Strategy<Value = Vec<u8>> {
    let string = || {
        prop_oneof![
            30 => r#""([ab,:\]} é😀]|\\["\\/n]|\\u0061|\\u00[eE]9|\\uffff|\\ud83d\\ude00){0,2}""#.prop_map(String::into_bytes),
            1 => r#""a?\\ud(83d|e00)(a|\\n|\\u0061)?""#.prop_map(String::into_bytes),
            1 => (0x80..=0xFFu8).prop_map(|byte| vec![b'"', byte, b'"']),
        ]
    };
    let spaced = |text: BoxedStrategy<Vec<u8>>| {
        ("[ \t\r\n]?", text, "[ \t\r\n]?")
            .prop_map(|it| [it.0.as_bytes(), &it.1, it.2.as_bytes()].concat())
    };
    let enclosed =
        |open: &[u8], items: Vec<Vec<u8>>, close: &[u8]| [open, &items.join(&b','), close].concat();
    let scalar = r"null|true|false|-?(0|[1-9][0-9]{0,20})(\.0{1,2})?([eE][-+]?[0-9]{1,3})?";
    let leaf = prop_oneof![scalar.prop_map(String::into_bytes), string()];
    let value = spaced(leaf.boxed()).prop_recursive(4, 24, 5, move |inner| {
        let member =
            (spaced(string().boxed()), inner.clone()).prop_map(|it| [it.0, it.1].join(&b':'));
        spaced(
            prop_oneof![
                1 => vec(inner, 0..4).prop_map(move |items| enclosed(b"[", items, b"]")),
                2 => vec(member, 0..6).prop_map(move |members| enclosed(b"{", members, b"}")),
            ]
            .boxed(),
        )
    });
    let depth = prop_oneof![4 => Just(0), 1 => 28..34usize];
    ("\u{FEFF}|||", depth, value).prop_map(|(mark, depth, value)| {
        [
            mark.into_bytes(),
            b"[".repeat(depth),
            value,
            b"]".repeat(depth),
        ]
        .concat()
    })
}

/// The content type and the body.
fn form(boundary: &str, parts: &[Vec<u8>]) -> (String, Vec<u8>) {
    let opening = format!("--{boundary}\r\ncontent-disposition: form-data; name=f\r\n\r\n");
    let mut body: Vec<u8> = parts
        .iter()
        .flat_map(|part| [opening.as_bytes(), part, b"\r\n"].concat())
        .collect();
    body.extend(format!("--{boundary}--\r\n").bytes());
    (format!("multipart/form-data; boundary={boundary}"), body)
}

fn form_fingerprint(boundary: &str, parts: &[Vec<u8>]) -> Fingerprint {
    let (content_type, body) = form(boundary, parts);
    let ignored = Ignored {
        multipart_boundary: true,
        ..Ignored::default()
    };
    let headers = [("content-type", content_type)].into_iter().collect();
    let key = idempotency_core::model::key::Key::new(b"k").unwrap();
    fingerprint::of(&headers, &body, &key, BodyRule::Bytes, &ignored).fingerprint
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_key_is_the_same_bare_quoted_or_in_a_body(text in "[!#-~]([ -~]{0,253}[!-~])?") {
        let (key, quoted) = (Some(Key::new(text.as_bytes()).unwrap()), quoted(text.as_bytes()));
        prop_assert_eq!(Key::from_header([text.as_bytes(), &quoted].into_iter()), Ok(key.clone()));
        let body = json!({"id": text}).to_string();
        prop_assert_eq!(Key::from_body(&Headers::default(), body.as_bytes(), &"/id".parse().unwrap()), Ok(key));
    }

    #[test]
    fn damaged_keys_are_read_safely(data in damaged(prop_oneof![
        "[ -~]{0,9}|k{250,260}|\"[a-z]{0,3}\"(;a=1|, \"a\"|\na)?".prop_map(String::into_bytes),
        value().prop_map(|id| json!({"id": id}).to_string().into_bytes()),
    ])) {
        invariants::key::check(&data);
    }

    #[test]
    fn json_bodies_match_exactly_when_they_mean_the_same(one in value(), other in value()) {
        let form = canonical(one.to_string().as_bytes(), &[]).unwrap();
        prop_assert_eq!(&canonical(respelled(&one).as_bytes(), &[]).unwrap(), &form);
        prop_assert_eq!(canonical(respelled(&other).as_bytes(), &[]).unwrap() == form, one == other);
    }

    #[test]
    fn damaged_json_is_read_safely(data in damaged(value().prop_map(|it| respelled(&it).into_bytes()))) {
        invariants::json::check(&data);
    }

    #[test]
    fn odd_json_keeps_its_released_canonical_form(whole in odd_json(), broken in damaged(odd_json())) {
        invariants::json::check(&whole);
        invariants::json::check(&broken);
    }

    #[test]
    fn forms_match_exactly_when_their_parts_do(
        boundaries in ["[-a-z]{8,20}", "[-a-z]{8,20}"], parts in vec(bytes(30), 1..4), others in vec(bytes(3), 1..3),
    ) {
        let fingerprint = form_fingerprint(&boundaries[0], &parts);
        prop_assert_eq!(form_fingerprint(&boundaries[1], &parts), fingerprint);
        prop_assert_eq!(form_fingerprint(&boundaries[1], &others) == fingerprint, others == parts);
        // The whole first form as the content of one part of the second.
        let disguised = form(&boundaries[0], &parts).1;
        prop_assert_ne!(form_fingerprint(&boundaries[1], &[disguised]), fingerprint);
    }

    #[test]
    fn damaged_forms_are_read_safely(data in damaged(("[-a]{1,3}", vec(bytes(20), 0..4)).prop_map(|(boundary, parts)| {
        let (content_type, body) = form(&boundary, &parts);
        [content_type.as_bytes(), b"\n", &body].concat()
    }))) {
        invariants::multipart::check(&data);
    }
}

#[test]
fn deep_json_neither_overflows_the_stack_nor_hides_the_key() {
    for (open, close) in [("[", "]"), ("{\"a\":", "}")] {
        let deep = open.repeat(100_000) + "1" + &close.repeat(100_000);
        assert_eq!(canonical(deep.as_bytes(), &[]), None);
        let body = format!("{{\"deep\":{deep},\"id\":7}}");
        let found = select(body.as_bytes(), &"/id".parse().unwrap());
        assert_eq!(found.unwrap(), [b"7"]);
    }
}
