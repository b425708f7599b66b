//! Reads the secrets that settings name by their environment variables.
//!
//! No error quotes the variable's name, which could be the secret, pasted in the wrong place.

use super::error::ConfigError;
use super::values::Name;

/// Reads one of the host's environment variables.
pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The value of `Authorization` for the token in this variable.
pub fn bearer(variable: &str, environment: Environment) -> Result<String, ConfigError> {
    let fault = match environment(variable).as_deref().map(str::trim) {
        None => "is not set; Wasm also needs it in vm_config.environment_variables",
        Some(token) if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) => {
            "must hold one token of printable ASCII, with no spaces"
        }
        Some(token) => return Ok(format!("Bearer {token}")),
    };
    let fault = format!("the variable that it names {fault}");
    Err(ConfigError::new("lookup.token_env", fault))
}

/// The password in the variable that the setting at `path` names.
pub fn password(
    variable: &Option<Name>,
    path: &str,
    environment: Environment,
) -> Result<Option<String>, ConfigError> {
    let Some(variable) = variable else {
        return Ok(None);
    };
    let fault = "names no variable that is set; Wasm also needs it in \
                 vm_config.environment_variables";
    let password = environment(&variable.0).filter(|value| !value.is_empty());
    let password = password.ok_or_else(|| ConfigError::new(path, fault))?;
    // A secret that was made from a file often ends with a line break.
    Ok(Some(password.trim_end_matches(['\r', '\n']).into()))
}
