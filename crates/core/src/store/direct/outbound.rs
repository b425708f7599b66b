//! One callout through the bridge's tunnel, and its replies.

use super::slots::{Node, SEED};
use crate::config::{ConfigError, Environment, Name};
use crate::model::{self, Headers, Request};
use crate::store::StoreError;
use crate::store::redis::describe_error;
use crate::store::resp::{Reply, read_replies, write_command};

/// Tells the bridge how many replies to expect.
pub const COMMANDS_HEADER: &str = "idempotency-commands";
/// Tells the bridge which server to connect to, as `host:port`.
pub const NODE_HEADER: &str = "idempotency-node";
/// The bridge's answer when it could not connect. The body is the status that Envoy gave it.
pub const UNREACHED_STATUS: u16 = 424;

/// With a cause that is safe to log.
#[derive(Clone)]
pub struct Fault(pub StoreError, pub String);

impl Fault {
    pub fn refusal(message: &[u8]) -> Self {
        Self(StoreError::NotApplied, describe_error(message))
    }
}

/// An `AUTH` command, or nothing. Any callout may be the first on its connection, so each has it.
#[derive(Clone, Default)]
pub struct Login(Vec<u8>);

impl Login {
    pub fn new(
        username: &Option<Name>,
        variable: &Option<Name>,
        path: &str,
        environment: Environment,
    ) -> Result<Self, ConfigError> {
        let Some(variable) = variable else {
            return Ok(Self::default());
        };
        let password = password(variable, path, environment)?;
        let username = username.as_ref().map(|name| name.0.as_str());
        let words = [Some("AUTH"), username, Some(&password)];
        let words: Vec<_> = words.into_iter().flatten().map(str::as_bytes).collect();
        let mut command = Vec::new();
        write_command(&mut command, &words);
        Ok(Self(command))
    }
}

/// The password in the variable that the setting at `path` names.
pub fn password(
    variable: &Name,
    path: &str,
    environment: Environment,
) -> Result<String, ConfigError> {
    // The name is not quoted, since it may be the password itself.
    let fault = "names no variable that is set; Wasm also needs it in \
                 vm_config.environment_variables";
    let password = environment(&variable.0).filter(|it| !it.is_empty());
    let password = password.ok_or_else(|| ConfigError::new(path, fault))?;
    // A secret that was made from a file often ends with a line break.
    Ok(password.trim_end_matches(['\r', '\n']).into())
}

/// Where a callout's commands go. Only callouts with the same one may use the same connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Destination {
    /// `None` for a configured address, of which `generation` picks one.
    pub address: Option<(String, u16)>,
    pub generation: u64,
}

impl Destination {
    pub fn of(request: &Request) -> Option<Self> {
        let text = |name| str::from_utf8(request.headers.get(name)?).ok();
        let (node, (_, generation)) = (text(NODE_HEADER)?, text(":authority")?.rsplit_once(".g")?);
        let (host, port) = node.rsplit_once(':')?;
        let port = port.parse().ok()?;
        Some(Self {
            address: (node != SEED).then(|| (host.trim_matches(['[', ']']).into(), port)),
            generation: generation.parse().ok()?,
        })
    }
}

pub struct Outbound {
    envelope: Envelope,
    body: Vec<u8>,
}

/// What is needed to read the replies.
pub struct Envelope {
    pub node: Node,
    generation: u64,
    commands: usize,
    logs_in: bool,
}

impl Outbound {
    pub fn new(node: Node, generation: u64, login: &Login) -> Self {
        let logs_in = !login.0.is_empty();
        Self {
            envelope: Envelope {
                node,
                generation,
                commands: logs_in.into(),
                logs_in,
            },
            body: login.0.clone(),
        }
    }

    pub fn reserve(&mut self, bytes: usize) {
        self.body.reserve(bytes);
    }

    /// Where to write exactly one command.
    pub fn next_command(&mut self) -> &mut Vec<u8> {
        self.envelope.commands += 1;
        &mut self.body
    }

    pub fn finish(self) -> (Request, Envelope) {
        let Self { envelope, body } = self;
        let mut digits = itoa::Buffer::new();
        let authority = envelope.node.authority(envelope.generation);
        let headers: Headers = [
            (":method", "POST"),
            (":path", "/"),
            (":authority", &authority),
            (NODE_HEADER, envelope.node.as_str()),
            (COMMANDS_HEADER, digits.format(envelope.commands)),
        ]
        .into_iter()
        .collect();
        (Request { headers, body }, envelope)
    }
}

impl Envelope {
    /// A reply for each command but the login, and why the login failed if it did.
    pub fn open<'a>(
        &self,
        reply: &'a model::Reply,
    ) -> Result<(Vec<Reply<'a>>, Option<String>), Fault> {
        let maybe = |cause| Fault(StoreError::MaybeApplied, cause);
        let unsent = |cause: &str| Fault(StoreError::NotApplied, cause.into());
        let response = match reply {
            model::Reply::Answered(response) => response,
            model::Reply::Broken => return Err(maybe("a reset or a timeout".into())),
            model::Reply::NotSent(cause) => return Err(unsent(cause)),
        };
        let mut replies = match (response.status, response.body.as_slice()) {
            (200, body) => {
                read_replies(body, self.commands).ok_or_else(|| maybe("a malformed reply".into()))
            }
            (UNREACHED_STATUS, b"503") => Err(unsent(
                "no connection: the server is down, or its name or TLS is wrong",
            )),
            (UNREACHED_STATUS, _) => Err(unsent(
                "a tunnel that Envoy refused; `idemctl check` tests the wiring",
            )),
            (status, _) => Err(maybe(format!("HTTP status {status}"))),
        }?;
        let refused = match replies.drain(..usize::from(self.logs_in)).next() {
            Some(Reply::Error(message)) => Some(format!("a login and {}", describe_error(message))),
            _ => None,
        };
        Ok((replies, refused))
    }
}
