//! The `protection` setting: whether records are encrypted or signed, and with which keys.

use serde::Deserialize;

use super::error::ConfigError;
use super::values::{Flag, Name, choice};

#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "an object with `mode` and `keys`")]
pub struct Protection {
    /// How records are written. "none" still reads protected ones.
    pub mode: ProtectionMode,
    /// The first key writes; all keys read.
    #[serde(default)]
    pub keys: Vec<ProtectionKey>,
    /// Also read plain records. Default false.
    pub accept_unprotected: Option<Flag>,
}

choice! {
    enum ProtectionMode { Encrypt = "encrypt", Sign = "sign", None = "none" }
}

#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "an object with `id` and `env`")]
pub struct ProtectionKey {
    /// Stored in each record, to find its key again.
    pub id: Name,
    /// An environment variable that holds 32 bytes as hex.
    pub env: Name,
}

impl Protection {
    pub(super) fn check(&self) -> Result<(), ConfigError> {
        if self.keys.is_empty() && self.mode != ProtectionMode::None {
            let fault = "this mode needs at least one key";
            return Err(ConfigError::new("protection.keys", fault));
        }
        for (index, key) in self.keys.iter().enumerate() {
            let mut earlier_keys = self.keys.iter().take(index);
            let fault = if key.id.0.len() > 64 {
                "longer than 64 bytes"
            } else if earlier_keys.any(|earlier| earlier.id == key.id) {
                "an earlier key has the same id"
            } else {
                continue;
            };
            let path = format!("protection.keys[{index}].id");
            return Err(ConfigError::new(path, fault));
        }
        Ok(())
    }
}
