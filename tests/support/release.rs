//! The last release, which `scripts/released.sh` builds from its commit.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde_json::{Value, json};

use super::config::visit;
use super::native::add_guards_socket;
use super::{Config, MODULE, NATIVE_MODULE, repo_path};

static RELEASE: LazyLock<PathBuf> =
    LazyLock::new(|| super::process::locate("scripts/released.sh", &["module"]));

pub fn released_file(path: &str) -> PathBuf {
    RELEASE.join(path)
}

impl Config {
    /// A file as the release shipped it, such as `envoy/redis.yaml`. It runs the built module.
    pub fn from_release(path: &str) -> Config {
        Config::from_yaml(&std::fs::read_to_string(released_file(path)).unwrap())
    }

    /// Runs the released module in every role: the native one, if the config is for that.
    pub fn released_module(self) -> Config {
        // The release has no transport socket.
        self.module_among(released_file, |chain| {
            if chain["transport_socket"]["typed_config"]["dynamic_module_config"].is_object() {
                chain.as_object_mut().unwrap().remove("transport_socket");
            }
        })
    }

    /// Undoes [`Config::released_module`].
    pub fn built_module(self) -> Config {
        self.module_among(repo_path, add_guards_socket)
    }

    fn module_among(self, files: fn(&str) -> PathBuf, edit_guarded: fn(&mut Value)) -> Config {
        if !self.native {
            return self.module(&files(MODULE));
        }
        self.wired().edit(|root| {
            visit(root, &mut |part| {
                if part
                    .pointer("/filters/0/typed_config/dynamic_module_config")
                    .is_some()
                {
                    edit_guarded(part);
                }
            });
            visit(root, &mut |part| {
                if let Some(module) = part.pointer_mut("/dynamic_module_config/module") {
                    *module = json!({"local": {"filename": files(NATIVE_MODULE)}});
                }
            })
        })
    }

    /// Runs the module in this file in every role.
    pub fn module(mut self, file: &Path) -> Config {
        let mut found = false;
        visit(&mut self.bootstrap, &mut |value| {
            if let Some(code) = value.pointer_mut("/vm_config/code") {
                (*code, found) = (json!({"local": {"filename": file}}), true);
            }
        });
        assert!(found, "the config has no plugin");
        self
    }
}
