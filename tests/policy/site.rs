//! Many policies in one Envoy, and short words for what happened to a request.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Config, Gate, Pending, Reply, Request, Response, Stack, unique};

/// Adds a copy of the public listener, whose filter has these settings as well.
pub fn with_listener(config: Config, base: &Config, name: &str, settings: Value) -> Config {
    let mut copy = base.clone().settings(settings).bootstrap;
    let mut listener = copy["static_resources"]["listeners"][0].take();
    listener["name"] = json!(name);
    config.edit(|root| {
        let listeners = root["static_resources"]["listeners"].as_array_mut();
        listeners.unwrap().push(listener);
    })
}

pub fn merged(mut base: Value, more: &Value) -> Value {
    let members = base.as_object_mut().unwrap();
    members.extend(more.as_object().unwrap().clone());
    base
}

/// A route that gives `policy` to every path under `prefix`.
pub fn under(prefix: &str, policy: Value) -> Value {
    merged(
        policy,
        &json!({"match": {"path": format!("{prefix}/{{*rest}}")}}),
    )
}

/// "ran", "replayed", or a problem's status and code.
pub fn outcome(response: &Response) -> String {
    let mut names = response.headers.keys();
    match response.code() {
        Some(code) => format!("{} {code}", response.status),
        None if names.any(|name| name.as_str().ends_with("-replayed")) => "replayed".into(),
        None => "ran".into(),
    }
}

/// Runs a program to its end, and returns what it printed.
pub async fn output_of(command: &mut Command) -> String {
    let command = std::mem::replace(command, Command::new(""));
    let program = command.get_program().to_owned();
    let output = tokio::process::Command::from(command).output().await;
    let output = output.unwrap_or_else(|error| panic!("cannot run {program:?}: {error}"));
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{program:?} failed: {errors}");
    String::from_utf8(output.stdout).unwrap()
}

/// A curl that prints only the body and ignores the user's own settings.
pub fn curl() -> Command {
    let mut curl = Command::new("curl");
    curl.args(["-q", "-sS", "--noproxy", "*", "--max-time", "60"]);
    curl
}

/// The paths under one prefix on one listener, which share a policy.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub stack: &'a Stack,
    pub port: u16,
    prefix: &'a str,
}

impl<'a> Site<'a> {
    pub fn new(stack: &'a Stack, listener: &str, prefix: &'a str) -> Self {
        let port = stack.envoy.port_of(listener);
        Site {
            stack,
            port,
            prefix,
        }
    }

    pub fn public(stack: &'a Stack, prefix: &'a str) -> Self {
        Self::new(stack, "public", prefix)
    }

    pub fn path(self) -> String {
        unique(&format!("{}/op", self.prefix))
    }

    /// A new path, and a POST to it that has the path as its key.
    pub fn operation(self) -> (String, Request) {
        let path = self.path();
        let request = Request::post(&path).key(&path).body("{}");
        (path, request)
    }

    pub async fn send(self, request: &Request) -> Response {
        request.send(self.port).await
    }

    /// For a path with no scripted reply. Its 201 tells the service's answer from Envoy's own.
    pub async fn outcome(self, request: &Request) -> String {
        let response = self.send(request).await;
        let outcome = outcome(&response);
        if outcome == "ran" {
            response.assert_fresh(201);
        }
        outcome
    }

    /// What happens to `retry` after `first` has run.
    pub async fn after(self, first: &Request, retry: &Request) -> String {
        let first = self.send(first).await;
        assert_eq!(outcome(&first), "ran", "{first:?}");
        let retry = self.send(retry).await;
        let outcome = outcome(&retry);
        if outcome == "replayed" {
            assert_eq!((retry.status, &retry.body), (first.status, &first.body));
        }
        outcome
    }

    /// What happens to a retry after the service gave `reply`.
    pub async fn after_reply(self, path: &str, request: &Request, reply: Reply) -> String {
        self.stack.upstream.once(path, reply);
        self.send(request).await;
        let outcome = outcome(&request.send_until_settled(self.port).await);
        let runs = 1 + usize::from(outcome == "ran");
        assert_eq!(self.stack.upstream.runs(path), runs, "{outcome}");
        outcome
    }

    /// Starts a request that the service answers with `status` once the gate opens.
    pub async fn hold(self, path: &str, request: &Request, status: u16) -> (Gate, Pending) {
        let (gate, upstream) = (Gate::default(), &self.stack.upstream);
        let runs = upstream.runs(path);
        upstream.once(path, Reply::status(status).wait(&gate).body("first"));
        let pending = request.begin(self.port);
        upstream.wait_for(path, runs + 1).await;
        (gate, pending)
    }

    /// The seconds left to the record of the latest request to `path`, found by the access log.
    pub async fn seconds_left(self, path: &str) -> u64 {
        let line = self.stack.envoy.wait_for_log(&format!(" {path} ")).await;
        let (_, id) = line.rsplit_once("record=").unwrap();
        let key = format!("idempotency:{}", id.trim());
        self.stack.redis().command(&["TTL", &key])
    }
}

pub fn form(path: &str, boundary: &str, content: &str) -> Request {
    let part = "Content-Disposition: form-data; name=\"note\"";
    Request::post(path)
        .key(path)
        .header(
            "content-type",
            format!("multipart/form-data; boundary={boundary}"),
        )
        .body(format!(
            "--{boundary}\r\n{part}\r\n\r\n{content}\r\n--{boundary}--\r\n"
        ))
}
