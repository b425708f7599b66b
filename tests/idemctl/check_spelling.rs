//! `idemctl check` reads a config as Envoy does, however it is spelt.

use serde_json::{Value, json};

use crate::check::{ORIGIN_DIFFERS, assert_finds, assert_names, findings_in, shipped, with_action};
use crate::check_wiring::edit_origin;
use crate::support::Config;
use crate::tool::idemctl;

/// An enum's value in upper case, in lower case, and by its number.
fn spellings(name: &str, number: u8) -> [Value; 3] {
    [name.into(), name.to_lowercase().into(), number.into()]
}

#[test]
fn an_enum_is_a_trap_in_any_letter_case_and_by_number() {
    for value in spellings("ORIGINAL_DST", 4) {
        let config = shipped().edit_cluster("service", |cluster| cluster["type"] = value);
        assert_finds(config, &["error origin-lacks-client"]);
    }
    for value in spellings("USE_DOWNSTREAM_PROTOCOL", 1) {
        let config =
            shipped().edit_cluster("service", |cluster| cluster["protocol_selection"] = value);
        assert_finds(config, &["error origin-lacks-client"]);
    }
    for value in spellings("HANDLE_INTERNAL_REDIRECT", 1) {
        let config = with_action("internal_redirect_action", value);
        assert_finds(
            config.settings(json!({"forward": null})),
            &["error inline-redirect"],
        );
    }
    for value in spellings("OVERWRITE_IF_EXISTS", 3) {
        let config = edit_origin(|origin| {
            origin["local_reply_config"]["mappers"][0]["headers_to_add"][0]["append_action"] = value
        });
        assert_names(config, ORIGIN_DIFFERS, "idempotency-proxy-flags");
    }
    for value in spellings("DROP_HEADER", 2) {
        let options = json!({"headers_with_underscores_action": value});
        let config = shipped()
            .edit_http(|manager| manager["common_http_protocol_options"] = options.clone());
        assert_finds(
            config.settings(json!({"header": "my_key"})),
            &["error key-header-changed"],
        );
    }
    for value in spellings("SANITIZE", 0) {
        let config =
            shipped().edit_http(|manager| manager["forward_client_cert_details"] = value.clone());
        let caller = json!({"caller": [{"header": "x-forwarded-client-cert"}]});
        assert_finds(config.settings(caller), &["error caller-header-changed"]);
    }
}

/// A running Envoy gives its config back in one spelling, so the two checks must agree.
#[tokio::test]
async fn an_origin_and_a_tunnel_that_mean_the_same_pass_in_any_spelling() {
    let retried = json!({"retry_on": "5xx"});
    let sound = Config::shipped("envoy/redis-cluster.yaml").edit_routes(|table| {
        let host = &mut table["virtual_hosts"][0];
        host["retry_policy"] = retried.clone();
        host["routes"][0]["route"]["internal_redirect_policy"] = json!({});
    });
    for (overwrite, provided) in spellings("OVERWRITE_IF_EXISTS_OR_ADD", 2)
        .into_iter()
        .zip(spellings("CLUSTER_PROVIDED", 6))
    {
        let mut text = sound.bootstrap.to_string();
        for (from, to) in [
            (r#""OVERWRITE_IF_EXISTS_OR_ADD""#, overwrite.to_string()),
            (r#""CLUSTER_PROVIDED""#, provided.to_string()),
            ("append_action", "appendAction".into()),
            ("local_reply_config", "localReplyConfig".into()),
            ("x-envoy-max-retries", "X-Envoy-Max-Retries".into()),
            (r#""0s""#, r#""0.000s""#.into()),
            (
                r#""max_headers_count":200"#,
                r#""max_headers_count":"200""#.into(),
            ),
            (
                r#"[{"upgrade_type":"CONNECT"}]"#,
                r#"{"upgrade_type":"CONNECT"}"#.into(),
            ),
        ] {
            assert!(text.contains(from), "{from}");
            text = text.replace(from, &to);
        }
        assert_eq!(findings_in(&text), [""; 0]);
        let envoy = Config::from_yaml(&text).wasm().own_process().start().await;
        let running = idemctl(&format!("check --admin 127.0.0.1:{}", envoy.admin_port));
        assert_eq!(running.json()["findings"], json!([]));
    }
}
