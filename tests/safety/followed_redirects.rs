//! A client follows the service's 307 or 308, with the same key and body.

use crate::held::{self, MODES};
use crate::support::{Config, Reply, Request, Setup, Shared, Stack, random_uuid, unique};

async fn stack() -> Shared {
    let configure = |config: Config| held::with_routes(config.patient());
    Setup::REDIS.shared(configure).await
}

fn post(path: &str, key: &str) -> Request {
    let request = Request::post(path).key(key).body(r#"{"amount":2000}"#);
    request.header("authorization", "Bearer ann")
}

fn redirect(stack: &Stack, status: u16, from: &str, to: &str) {
    (stack.upstream).on(from, Reply::status(status).header("location", to));
}

/// Asserts that the requests run in turn, once each, and that all are then replayed.
async fn assert_each_runs_once(stack: &Stack, paths: &[&str], key: &str) {
    let mut firsts = Vec::new();
    for path in paths {
        let first = post(path, key).send_until_settled(stack.envoy.port).await;
        assert_eq!((first.code(), first.replayed()), (None, false), "{path}");
        firsts.push(first);
    }
    assert_eq!(firsts.last().unwrap().status, 201);
    for (path, first) in paths.iter().zip(&firsts) {
        let retry = post(path, key).send_until_settled(stack.envoy.port).await;
        retry.assert_replay_of(first);
        assert_eq!(stack.upstream.runs(path), 1, "{path}");
    }
}

#[support::tag(each_envoy)]
#[tokio::test]
async fn a_redirect_to_the_same_path_with_a_slash_runs_once() {
    let stack = stack().await;
    for mode in MODES {
        for (status, origin, key) in [
            (308, "", unique("order")),
            (307, "http://api.test", random_uuid()),
        ] {
            let from = unique(&format!("{mode}/pay"));
            let to = format!("{from}/");
            redirect(&stack, status, &from, &format!("{origin}{to}"));
            assert_each_runs_once(&stack, &[&from, &to], &key).await;
        }
    }
}

#[support::tag(each_envoy)]
#[tokio::test]
async fn each_request_of_a_chain_runs_once() {
    let stack = stack().await;
    let [a, b, c] = ["/v1", "/v2", "/v3"].map(unique);
    redirect(&stack, 308, &a, &b);
    redirect(&stack, 307, &b, &c);
    assert_each_runs_once(&stack, &[&a, &b, &c], &random_uuid()).await;
}

#[support::tag(each_envoy)]
#[tokio::test]
async fn a_redirect_frees_the_key_for_nothing_else() {
    let stack = stack().await;
    for status in [307, 302] {
        let ([from, to, elsewhere], key) = (["/from", "/to", "/other"].map(unique), unique("k"));
        redirect(&stack, status, &from, &to);
        stack.send(&post(&from, &key)).await.assert_fresh(status);
        let mut others = vec![post(&elsewhere, &key), post(&to, &key).body("changed")];
        others.extend((status == 302).then(|| post(&to, &key)));
        for other in others {
            stack.send(&other).await.assert_problem(422, "key-reused");
        }
        assert_eq!(
            stack.upstream.runs(&to) + stack.upstream.runs(&elsewhere),
            0
        );
    }
}

#[support::tag(each_envoy)]
#[tokio::test]
async fn the_target_does_not_run_again_under_a_new_token() {
    let stack = stack().await;
    let (from, key) = (unique("/pay"), random_uuid());
    let to = format!("{from}/");
    redirect(&stack, 307, &from, &to);
    assert_each_runs_once(&stack, &[&from, &to], &key).await;
    for path in [&from, &to] {
        let request = Request::post(path).key(&key).body(r#"{"amount":2000}"#);
        let refusal = stack
            .send(&request.header("authorization", "Bearer new"))
            .await;
        refusal.assert_problem(422, "caller-mismatch");
    }
}
