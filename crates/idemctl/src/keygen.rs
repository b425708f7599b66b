//! `idemctl keygen`.

use anyhow::Result;
use idempotency_ops::random;

use crate::exit::Exit;
use crate::output::Output;

#[derive(serde::Serialize)]
struct Key {
    key: String,
}

pub fn run(output: Output) -> Result<Exit> {
    output.print(&Key {
        key: hex::encode(random::<32>()?),
    })?;
    Ok(Exit::Done)
}

impl std::fmt::Display for Key {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        writeln!(out, "{}", self.key)
    }
}
