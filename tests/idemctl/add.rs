//! `idemctl add`, judged by running what it prints.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::{
    Config, Envoy, Gate, Redis, Reply, Request, Seen, Upstream, repo_path, succeed,
};
use crate::tool::{PLAIN, TempFile, certificates, idemctl, jwt};

pub fn edge(certificates: &Path) -> String {
    let text = std::fs::read_to_string(repo_path("tests/idemctl/configs/edge.yaml")).unwrap();
    text.replace("CERTS", certificates.to_str().unwrap())
}

fn manager(config: &mut Value) -> &mut Value {
    &mut config["static_resources"]["listeners"][0]["filter_chains"][0]["filters"][0]["typed_config"]
}

pub fn plain_with(edit: impl FnOnce(&mut Value)) -> String {
    Config::shipped(PLAIN)
        .edit(|root| edit(manager(root)))
        .bootstrap
        .to_string()
}

pub fn assert_envoy_accepts(suffix: &str, text: &str) {
    let file = TempFile::new(suffix, text);
    let mut envoy = Command::new(Envoy::binary());
    succeed(
        envoy
            .current_dir(repo_path(""))
            .args(["--mode", "validate", "-c", &file.to_string()]),
    );
}

/// Checks that an unkeyed request and then a keyed one, sent twice, ran once each and looked alike.
#[track_caller]
fn assert_alike(upstream: &Upstream, path: &str) -> Seen {
    let [unkeyed, keyed] = <[Seen; 2]>::try_from(upstream.seen(path)).unwrap();
    let shared = |seen: &Seen| {
        let mut seen = seen.clone();
        seen.remove_key_and_ids();
        assert!(seen.headers.remove("x-request-id").is_some());
        (seen.target, seen.headers, seen.body)
    };
    assert_eq!(shared(&keyed), shared(&unkeyed));
    keyed
}

async fn send_both_ways(request: Request, key: &str, port: u16) {
    let unkeyed = request.send(port).await;
    let keyed = request.key(key);
    let first = keyed.send(port).await;
    first.assert_fresh(201);
    for name in ["x-served-by", "server", "via"] {
        assert_eq!(
            first.header_lines(name),
            unkeyed.header_lines(name),
            "{name}"
        );
    }
    keyed.send(port).await.assert_replay_of(&first);
}

#[tokio::test]
async fn keyed_and_unkeyed_requests_reach_the_service_alike() {
    let (upstream, certificates) = (Upstream::start(), certificates());
    let added = idemctl("add - --memory")
        .input(edge(certificates.path()))
        .ok();
    assert!(
        added.err.contains("listener tunnel: left as it is"),
        "{}",
        added.err
    );
    let envoy = Config::from_yaml(&added.out)
        .upstream(upstream.port)
        .start()
        .await;

    for (target, rewritten) in [
        ("/v1//pay?a=b", "/v1/api/pay"),
        ("/users/7/pay", "/pay/7"),
        ("/split", "/split"),
    ] {
        let request = Request::post(target).header("x-debug", "1").body("{}");
        let request = request.header("x-forwarded-for", "192.0.2.1");
        send_both_ways(request, target, envoy.port).await;
        let seen = assert_alike(&upstream, rewritten);
        assert_eq!(
            (seen.header("x-edge"), seen.header("x-version")),
            (Some("yes"), Some("1.10"))
        );
    }

    // jwt_authn removes the token, yet two members who pick one key stay apart.
    for member in ["ann", "bob"] {
        let token = jwt(&json!({"iss": "members.test", "sub": member}));
        let path = format!("/{member}");
        let request = Request::post(&path)
            .header("authorization", token)
            .body("{}");
        send_both_ways(request, "same", envoy.port_of("members")).await;
        assert_eq!(
            assert_alike(&upstream, &path).header("x-user"),
            Some(member)
        );
    }
    let stranger = Request::post("/ann").key("same").body("{}");
    assert_eq!(stranger.send(envoy.port_of("members")).await.status, 401);

    for header in [
        "Idempotency-Key:",
        "Idempotency-Key: tls",
        "Idempotency-Key: tls",
    ] {
        let options = "-fsS --noproxy * --cacert ca.pem --cert leaf.pem --key leaf.key -d {}";
        let url = format!("https://127.0.0.1:{}/tls", envoy.port_of("secure"));
        let mut curl = Command::new("curl");
        succeed(
            curl.current_dir(&certificates)
                .args(options.split(' '))
                .args(["-H", header, &url]),
        );
    }
    let seen = assert_alike(&upstream, "/tls");
    assert_eq!(seen.header("x-forwarded-proto"), Some("https"));
    assert!(seen.header("x-forwarded-client-cert").is_some());

    // The route's retries remain for unkeyed requests alone.
    upstream.on("/split/fails", Reply::status(500));
    let failing = Request::post("/split/fails").body("{}");
    assert_eq!(envoy.send(&failing.clone().key("fails")).await.status, 500);
    assert_eq!(upstream.runs("/split/fails"), 1);
    envoy.send(&failing).await;
    assert_eq!(upstream.runs("/split/fails"), 4);

    // The user's own error page is kept, and still frees the key.
    for _ in 0..2 {
        let closed = envoy.send(&Request::post("/closed").key("closed")).await;
        assert_eq!(closed.assert_fresh(503).text(), "closed for the night");
    }
    let large = |size| Request::post("/split").key("large").body(vec![0; size]);
    envoy.send(&large(10 << 20)).await.assert_fresh(201);
    let refusal = envoy.send(&large((10 << 20) + 1)).await;
    refusal.assert_problem(413, "request-too-large");
}

#[test]
fn no_buffer_limit_is_raised_and_the_filter_is_told_of_a_small_one() {
    let plain = include_str!("configs/plain.yaml");
    let mut edge = Config::from_yaml(plain).bootstrap;
    edge["static_resources"]["listeners"][0]["per_connection_buffer_limit_bytes"] = json!(32_768);
    let edge = &*edge.to_string();
    for (input, options, setting, size) in [
        (plain, "", "max_inline_size", Value::Null),
        (plain, "--inline", "max_request_size", json!(1 << 20)),
        (edge, "", "max_inline_size", json!(32_768)),
        (edge, "--inline", "max_request_size", json!(32_768)),
    ] {
        let added = idemctl(&format!("add - --memory {options}"))
            .input(input)
            .ok()
            .out;
        let limits = |text: &str| {
            let listener = &Config::from_yaml(text).bootstrap["static_resources"]["listeners"][0];
            listener["per_connection_buffer_limit_bytes"].clone()
        };
        assert_eq!(limits(&added), limits(input));
        assert_eq!(Config::from_yaml(&added).setting(setting), size);
    }
}

#[support::tag(slow)]
#[tokio::test]
async fn an_inline_filter_on_a_redis_cluster_takes_the_given_settings() {
    let (upstream, redis) = (Upstream::start(), Redis::cluster().start().await);
    let protection = json!({"mode": "encrypt", "keys": [{"id": "1", "env": "RECORD_KEY"}]});
    let settings = json!({"namespace": "shop", "protection": protection});
    let node = format!("127.0.0.1:{}", redis.ports()[0]);
    let add = format!("add {PLAIN} --inline --redis {node} --redis-cluster --config -");
    let added = idemctl(&add).input(settings.to_string()).ok().out;
    assert!(!added.contains("idempotency_origin"));

    let config = Config::from_yaml(&added).upstream(upstream.port);
    let envoy = config
        .process_env("RECORD_KEY", idemctl("keygen").ok().out.trim())
        .start()
        .await;
    send_both_ways(Request::post("/pay").body("{}"), "k", envoy.port).await;
    assert_alike(&upstream, "/pay");
    assert!(matches!(&redis.keys()[..], [key] if key.starts_with("shop:")));
}

#[test]
fn running_it_twice_changes_nothing() {
    let inputs = [edge(Path::new("/certs")), plain_with(|_| {})];
    for input in inputs {
        for options in ["--memory", "--redis redis.test:6379"] {
            let add = |text: &str| idemctl(&format!("add - {options}")).input(text).ok().out;
            let once = add(&input);
            assert!(once.contains("idempotency.wasm"));
            assert_eq!(add(&once), once);
            idemctl("check -").input(once).ok();
        }
    }
}

#[support::tag(slow)]
#[test]
fn listeners_added_one_at_a_time_share_the_store() {
    let certificates = certificates();
    let module = "./dist/idempotency.wasm";
    let add = |options| idemctl(&format!("add - --module {module} {options}"));
    let first = add("--listener edge --redis 127.0.0.1:6379");
    let first = first.input(edge(certificates.path())).ok().out;
    assert_eq!(first.matches("allow_on_headers_stop_iteration").count(), 1);
    assert_eq!(
        first.matches(module).count(),
        2,
        "the filter and the bridge"
    );
    let second = add("--listener members").input(first).ok().out;
    assert_eq!(
        second
            .replace('\\', "")
            .matches(r#""cluster":"idempotency_store""#)
            .count(),
        2
    );
    // As YAML, so that Envoy's own reading of `yes` and `1.10` is what counts.
    assert_envoy_accepts(".yaml", &second);
    assert!(second.contains("value: \"yes\"") && second.contains("use_remote_address: true"));
}

#[support::tag(slow)]
#[test]
fn camel_case_json_from_windows_stays_json() {
    let mut text = plain_with(|_| {}).replace(",", ",\r\n");
    for (snake, camel) in [
        ("static_resources", "staticResources"),
        ("filter_chains", "filterChains"),
        ("typed_config", "typedConfig"),
        ("route_config", "routeConfig"),
        ("virtual_hosts", "virtualHosts"),
        ("http_filters", "httpFilters"),
    ] {
        text = text.replace(snake, camel);
    }
    let added = idemctl("add - --memory")
        .input(format!("\u{feff}{text}"))
        .ok();
    assert_eq!(
        added.json()["staticResources"]["listeners"][1]["name"],
        "idempotency_origin"
    );
    assert_envoy_accepts(".json", &added.out);
}

#[test]
fn a_config_that_has_the_filter_comes_back_with_its_comments() {
    let shipped = std::fs::read_to_string(repo_path("envoy/redis.yaml")).unwrap();
    assert_eq!(idemctl("add envoy/redis.yaml").ok().out, shipped);
}

#[test]
fn the_shipped_origins_and_tunnels_are_what_add_prints() {
    for name in ["envoy", "jwt-cors", "redis", "redis-cluster"] {
        let mut script = Command::new(repo_path("scripts/examples.sh"));
        let printed = succeed(script.args([name, env!("CARGO_BIN_EXE_idemctl")]));
        let shipped = std::fs::read(repo_path(&format!("envoy/{name}.yaml"))).unwrap();
        assert!(
            printed == shipped,
            "write envoy/{name}.yaml with scripts/examples.sh"
        );
    }
}

#[test]
fn the_shipped_filters_are_what_add_prints_but_for_their_settings() {
    let parts = |config: Config| {
        let mut root = config.raw_settings("").bootstrap;
        let mut filters =
            root["static_resources"]["listeners"][0]["filter_chains"][0]["filters"].take();
        let filters = filters.as_array_mut().unwrap();
        let http_filters = filters.pop().unwrap()["typed_config"]["http_filters"].take();
        (
            filters.clone(),
            http_filters,
            root["layered_runtime"].take(),
        )
    };
    for (name, option) in [
        ("envoy", ""),
        ("redis", ""),
        ("redis-cluster", ""),
        ("native", "--native"),
    ] {
        let added = idemctl(&format!("add {PLAIN} --memory {option}")).ok().out;
        let shipped = Config::shipped(&format!("envoy/{name}.yaml"));
        assert_eq!(parts(shipped), parts(Config::from_yaml(&added)));
    }
}

#[test]
fn many_listeners_in_one_line_of_json_stay_in_one_line() {
    const COUNT: usize = 200;
    let config = Config::shipped(PLAIN).edit(|root| {
        let listeners = &mut root["static_resources"]["listeners"];
        let plain = listeners[0].to_string();
        let numbered = |number: usize| {
            let named = plain.replace("public", &format!("public_{number}"));
            let listener = named.replace("10000", &(10000 + number).to_string());
            listener.parse::<Value>().unwrap()
        };
        *listeners = (0..COUNT).map(numbered).collect();
    });
    let input = config.bootstrap.to_string();
    assert!(
        input.len() > u16::MAX.into(),
        "wider than `format!` can pad"
    );
    let added = idemctl("add - --redis 127.0.0.1:6379").input(input).ok();
    assert_eq!(added.out.lines().count(), 1);
    let listeners = &added.json()["static_resources"]["listeners"];
    assert_eq!(listeners.as_array().unwrap().len(), 2 * COUNT + 1);
    idemctl("check -").input(added.out).ok();
}

#[tokio::test]
async fn routes_under_a_matcher_are_sent_once_like_the_others() {
    let route = |timeout| {
        let retries = json!({"retry_on": "5xx,connect-failure"});
        let action = json!({"cluster": "service", "timeout": timeout, "retry_policy": retries});
        json!({"match": {"prefix": "/"}, "route": action})
    };
    let action = |kind, mut config: Value| {
        config["@type"] = json!(format!("type.googleapis.com/envoy.config.route.v3.{kind}"));
        json!({"action": {"name": kind, "typed_config": config}})
    };
    let input = "type.googleapis.com/envoy.type.matcher.v3.HttpRequestHeaderMatchInput";
    let tree = json!({
        "input": {"name": "path", "typed_config": {"@type": input, "header_name": ":path"}},
        "exact_match_map": {"map": {
            "/single": action("Route", route("20s")),
            "/listed": action("RouteList", json!({"routes": [route("90s")]})),
        }},
    });
    let host = json!({"name": "service", "domains": ["*"], "matcher": {"matcher_tree": tree}});
    let plain = plain_with(|manager| manager["route_config"]["virtual_hosts"][0] = host);
    let inline = idemctl("add - --inline --memory").input(&plain).ok();
    assert_eq!(
        inline.out.matches("safe_retries").count(),
        1,
        "only a list has room for a twin"
    );
    assert!(inline.err.contains("can have no twin"), "{}", inline.err);
    for added in [inline.out, idemctl("add - --memory").input(plain).ok().out] {
        let upstream = Upstream::start();
        let config = Config::from_yaml(&added).upstream(upstream.port);
        let envoy = config.start().await;
        for path in ["/single", "/listed"] {
            upstream.on(path, Reply::status(500));
            let request = Request::post(path).body("{}");
            envoy
                .send(&request.clone().key(path))
                .await
                .assert_fresh(500);
            assert_eq!(upstream.runs(path), 1);
            envoy.send(&request).await;
            assert_eq!(upstream.runs(path), 3);
        }
    }
}

#[test]
fn what_it_cannot_handle_is_refused_by_name() {
    let with_route = |field: &str, value: Value| {
        plain_with(|manager| {
            manager["route_config"]["virtual_hosts"][0]["routes"][0][field] = value
        })
    };
    let subject = json!([{"header": {"key": "x-who", "value": "%DOWNSTREAM_PEER_SUBJECT%"}}]);
    let needs_client = with_route("request_headers_to_add", subject);
    let overruling = plain_with(|manager| {
        let host = &mut manager["route_config"]["virtual_hosts"][0];
        host["retry_policy"] = json!({"retry_on": "5xx"});
        host["request_headers_to_remove"] = json!(["x-envoy-max-retries"]);
    });
    let taken = Config::shipped(PLAIN)
        .cluster("idempotency_store", 1)
        .bootstrap
        .to_string();
    for (options, input, cause) in [
        (
            "",
            plain_with(|manager| manager["scoped_routes"] = json!({"name": "r"})),
            "from scoped_routes",
        ),
        (
            "",
            plain_with(|manager| manager["http_filters"] = json!([])),
            "end with the router",
        ),
        (
            "",
            json!({"dynamic_resources": {"lds_config": {"ads": {}}}}).to_string(),
            "LDS",
        ),
        (
            "--memory",
            needs_client.clone(),
            "%DOWNSTREAM_PEER_SUBJECT%",
        ),
        ("--inline --memory", overruling, "unsafe-retry"),
        (
            "--redis redis.test:6379",
            taken,
            "another idempotency_store",
        ),
    ] {
        assert_eq!(
            idemctl(&format!("add - {options}"))
                .input(input)
                .fails(1, cause)
                .out,
            ""
        );
    }
    idemctl("add - --inline --memory").input(needs_client).ok();
}

#[test]
fn bad_input_names_its_cause() {
    idemctl("add missing.yaml").fails(2, "missing.yaml");
    idemctl("add - --memory").input("a: [").fails(2, "line");
    idemctl("add - --memory")
        .input("ttl: 1h")
        .fails(2, "not an Envoy config");
    idemctl(&format!("add {PLAIN} --listener pubic")).fails(2, "there are: public");
    idemctl(&format!("add {PLAIN} --redis redis.test")).fails(2, "HOST:PORT");
    idemctl(&format!("add {PLAIN} --config -"))
        .input("leese: 1s")
        .fails(2, "leese");
}

#[support::tag(slow)]
#[tokio::test]
async fn an_http2_service_that_ends_its_stream_late_holds_up_no_other_request() {
    let plain = Config::shipped(PLAIN).http2_cluster("service");
    let added = idemctl("add - --memory")
        .input(plain.bootstrap.to_string())
        .ok()
        .out;
    let upstream = Upstream::start();
    let config = Config::from_yaml(&added).upstream(upstream.port).workers(1);
    let envoy = config.start().await;

    let never = Gate::default();
    let whole = Reply::status(201).header("content-length", "2").chunk("ok");
    upstream.on("/late", whole.wait(&never));
    for path in ["/late", "/next"] {
        let request = Request::post(path).key(path).body("{}");
        envoy.send(&request).await.assert_fresh(201);
    }
}
