//! Files that are empty, or too much to read.

use crate::check::findings_in;
use crate::tool::{PLAIN, TempFile, idemctl};

fn repeated(item: &str, count: usize) -> String {
    format!("[{}]", vec![item; count].join(","))
}

fn nested(depth: usize, core: &str) -> String {
    format!("{}{core}{}", "[".repeat(depth), "]".repeat(depth))
}

#[test]
fn an_empty_file_fails_the_check_but_is_default_settings() {
    for text in ["", " \r\n", "# to do\n", "\u{feff}---\n"] {
        assert_eq!(findings_in(text), ["error empty-file"]);
        idemctl(&format!("add {PLAIN} --memory --config -"))
            .input(text)
            .ok();
    }
    let json = TempFile::new(".json", "");
    assert_eq!(idemctl(&format!("check {json}")).run().code, 1);
    idemctl(&format!("add {PLAIN} --memory --config {json}")).ok();
}

#[test]
fn every_command_refuses_a_file_beyond_the_limits_and_names_the_limit() {
    let aliased = |anchored: String, uses: String| format!("a: &a {anchored}\nb: {uses}");
    let many = || repeated("*a", 20_000);
    for (suffix, text, cause) in [
        (
            ".yaml",
            aliased(repeated("x", 20_000), many()),
            "1000000 keys and values",
        ),
        (
            ".yaml",
            aliased("x".repeat(50_000), many()),
            "16.0 MiB of text",
        ),
        (
            ".yaml",
            aliased(nested(100, ""), nested(100, "*a")),
            "127 levels",
        ),
        (".yaml", "[".repeat(100_000), "127 levels"),
        (".yaml", "- ".repeat(100_000), "127 levels"),
        (".json", nested(100_000, ""), "127 levels"),
        (".json", " ".repeat((16 << 20) + 1), "larger than 16.0 MiB"),
        (".yaml", "&a [*a, *a]".into(), "inside its own anchor"),
    ] {
        let file = TempFile::new(suffix, text);
        for command in [
            "check".into(),
            "add".into(),
            format!("add {PLAIN} --config"),
            "list --redis redis://127.0.0.1:1 --config".into(),
        ] {
            idemctl(&format!("{command} {file}")).fails(2, cause);
        }
    }
    assert_eq!(findings_in(&nested(127, "")), ["error invalid-setting"]);
}

#[test]
fn a_file_may_end_in_the_middle_of_a_line() {
    assert_eq!(findings_in("caller: []\nnamespace: |\n  shop"), [""; 0]);
    idemctl("check -").input("ttl: \"\\").fails(2, "line 1");
}

#[test]
fn an_alias_never_takes_the_value_of_another_anchor() {
    let start = "caller: []\nmode: &a enforce\nlease: &a 9s\n";
    let (alias, other) = ("max_wait: *a\n", "namespace: &b shop\n");
    // Of the three values, only the right one is a duration.
    for text in [
        [start, alias, ""],
        [start, alias, other],
        [start, other, alias],
    ] {
        assert_eq!(findings_in(&text.concat()), [""; 0]);
    }
}

#[test]
fn a_key_that_is_given_twice_is_refused() {
    let check = idemctl("check -").input("ttl: 1h\nttl: 2h\n");
    check.fails(2, r#""ttl" twice"#);
}
