//! The `replay_headers` setting: headers that a replay leaves out, or copies from the retry.

use serde::Deserialize;

use super::values::HeaderName;

/// These say how to read a body or a connection, so a replay must keep the stored ones.
const FRAMING: [&str; 9] = [
    "connection",
    "content-encoding",
    "content-length",
    "keep-alive",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ReplayHeaders {
    pub drop: Vec<String>,
    pub echo: Vec<String>,
}

#[derive(Clone, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(
    deny_unknown_fields,
    expecting = "an object with `drop` or `echo`, or null"
)]
pub struct ReplayHeadersSetting {
    /// Left out of a replay.
    drop: Option<Vec<HeaderName>>,
    /// Copied from the retry that is being answered.
    echo: Option<Vec<HeaderName>>,
}

impl From<ReplayHeadersSetting> for ReplayHeaders {
    fn from(setting: ReplayHeadersSetting) -> Self {
        let [drop, echo] = [setting.drop, setting.echo].map(|names| {
            let mut names: Vec<String> = names.into_iter().flatten().map(Into::into).collect();
            crate::model::sort(&mut names);
            names.dedup();
            names
        });
        Self { drop, echo }
    }
}

impl ReplayHeaders {
    pub(super) fn fault(&self) -> Option<String> {
        let mut all = self.drop.iter().chain(&self.echo);
        if let Some(name) = all.find(|name| FRAMING.contains(&name.as_str())) {
            return Some(format!("a replay with another {name} could not be read"));
        }
        let name = self.drop.iter().find(|name| self.echo.contains(name))?;
        Some(format!("{name} is in both `drop` and `echo`"))
    }
}
