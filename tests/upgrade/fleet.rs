//! One Envoy with each module, before one service and one Redis.

use crate::support::{Config, Envoy, Request, Setup, Stack, unique};

pub struct Fleet {
    /// Its Envoy runs the built module.
    pub stack: Stack,
    released: Envoy,
}

impl Fleet {
    /// Both Envoys get `envoy/redis.yaml`, with the same edits.
    pub async fn start(edit: impl FnOnce(Config) -> Config) -> Fleet {
        Fleet::differing(edit, |config| config).await
    }

    /// Only the built module's Envoy gets the second edit.
    pub async fn differing(
        edit: impl FnOnce(Config) -> Config,
        edit_built: impl FnOnce(Config) -> Config,
    ) -> Fleet {
        let mut common = None;
        let edit = |config: Config| edit_built(common.insert(edit(config.patient())).clone());
        let stack = Setup::REDIS.start(edit).await;
        let released = common.unwrap().released_module().start().await;
        Fleet { stack, released }
    }

    pub fn envoys(&self) -> [&Envoy; 2] {
        [&self.released, &self.stack.envoy]
    }
}

/// A new path under `prefix`, and one caller's POST to it that has the path as its key.
pub fn operation(prefix: &str) -> (String, Request) {
    let path = unique(&format!("{prefix}/op"));
    let request = Request::post(&path)
        .key(&path)
        .header("authorization", "Bearer alice")
        .body(r#"{"amount":2000}"#);
    (path, request)
}
