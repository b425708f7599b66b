//! One plugin in Envoy's config. Plugins that share a VM share its globals, so all state is here.

use std::rc::Rc;

use idempotency_core::Exclusive;
use idempotency_core::config::{Config, ConfigError, Module, Role};
use idempotency_core::model::Reply;

use super::abi::{self, BufferType, LogLevel};
use super::bridge::BridgeConnection;
use super::driver::Driver;
use super::filter::Filter;
use super::handover;
use super::reader::BodyReader;

/// A request or a connection.
pub enum Context {
    Filter(Filter),
    Reader(BodyReader),
    Bridge(BridgeConnection),
}

#[derive(Clone)]
pub enum Root {
    Filter(Rc<Exclusive<Driver>>),
    Bridge,
    Reader,
}

impl Root {
    /// `size` is that of its settings.
    pub fn load(id: u32, size: usize) -> Result<Self, ConfigError> {
        let text = abi::buffer(BufferType::PluginConfiguration, 0, size);
        let config = Config::parse_for(Module::Wasm, &text)?;
        let name = format!("{:?}", config.role).to_lowercase();
        let root = match config.role {
            Role::Filter => Self::Filter(handover::share(Driver::new(id, config)?)),
            Role::Bridge => Self::Bridge,
            Role::Reader => Self::Reader,
        };
        let version = env!("CARGO_PKG_VERSION");
        let greeting = format!("envoy-idempotency {version} started as {name}");
        abi::log(LogLevel::Info, &greeting);
        Ok(root)
    }

    pub fn new_context(self, id: u32) -> Context {
        match self {
            Self::Filter(driver) => Context::Filter(Filter::new(id, driver)),
            Self::Bridge => Context::Bridge(BridgeConnection::default()),
            Self::Reader => Context::Reader(BodyReader::new(id)),
        }
    }

    /// True once a retired root has finished.
    pub fn on_tick(self) -> bool {
        matches!(self, Self::Filter(driver) if driver.ask(Driver::on_tick) == Some(true))
    }

    pub fn on_wake(self) {
        self.drive(Driver::on_wake);
    }

    pub fn on_reply(self, token: u32, reply: Reply) {
        self.drive(move |driver| driver.on_reply(token, reply));
    }

    /// A reload has replaced it. False if it must stay until its records are settled.
    pub fn retire(self) -> bool {
        let Self::Filter(driver) = self else {
            return true;
        };
        driver.ask(Driver::retire).unwrap_or_else(|| {
            driver.run(Driver::retire_at_next_tick);
            false
        })
    }

    fn drive(self, work: impl FnOnce(&mut Driver) + 'static) {
        if let Self::Filter(driver) = self {
            driver.run(work);
        }
    }
}
