//! The ways to deploy the filter, and running one suite on each of them.

use std::any::type_name_of_val;
use std::ops::Deref;
use std::sync::{Arc, Once};

use serde_json::json;
use tokio::sync::Mutex;

use super::spare::Spare;
use super::{Config, Envoy, Redis, RedisOptions, Request, Response, Upstream};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Store {
    Memory,
    Redis,
    RedisCluster,
}

impl Store {
    pub fn shipped_config(self) -> Config {
        match self {
            Store::Memory => Config::shipped("envoy/envoy.yaml"),
            Store::Redis => Config::shipped("envoy/redis.yaml"),
            Store::RedisCluster => Config::shipped("envoy/redis-cluster.yaml"),
        }
    }

    /// Starts the store's servers, and points `config` at them.
    pub async fn start(
        self,
        config: Config,
        options: fn(RedisOptions) -> RedisOptions,
    ) -> (Config, Option<Redis>) {
        let servers = match self {
            Store::Memory => return (config, None),
            Store::Redis => Redis::single(),
            Store::RedisCluster => Redis::cluster(),
        };
        let redis = options(servers).start().await;
        (config.redis(&redis.ports()), Some(redis))
    }
}

#[derive(Clone, Copy)]
pub struct Setup {
    pub store: Store,
    pub detached: bool,
    placement: Placement,
}

/// Gives the Envoy config for a store. As in the shipped files, the service is the cluster
/// `service` on port 8080, and Redis is on 6379, or on 7000 to 7002.
#[derive(Clone, Copy)]
struct Placement {
    name: &'static str,
    config: fn(Store) -> Config,
}

impl Setup {
    pub const MEMORY: Setup = Setup::shipped(Store::Memory);
    pub const REDIS: Setup = Setup::shipped(Store::Redis);
    pub const CLUSTER: Setup = Setup::shipped(Store::RedisCluster);

    pub const fn shipped(store: Store) -> Setup {
        let placement = Placement {
            name: "shipped",
            config: Store::shipped_config,
        };
        Setup {
            store,
            detached: true,
            placement,
        }
    }

    pub const fn inline(self) -> Setup {
        Setup {
            detached: false,
            ..self
        }
    }

    pub const fn max_request_size(self) -> usize {
        if self.detached { 10 << 20 } else { 1 << 20 }
    }

    /// Takes the config from `config` in place of the shipped file. `name` must be its own.
    pub const fn placed(self, name: &'static str, config: fn(Store) -> Config) -> Setup {
        Setup {
            placement: Placement { name, config },
            ..self
        }
    }

    /// Starts a service, the store (behind fault proxies) and an Envoy, for one test alone.
    pub async fn start(self, edit: impl FnOnce(Config) -> Config) -> Stack {
        let upstream = Upstream::start();
        let config = (self.placement.config)(self.store).upstream(upstream.port);
        let (mut config, redis) = self.store.start(config, RedisOptions::proxied).await;
        if !self.detached {
            // As `add --inline` leaves it.
            config = config.settings(json!({"forward": null, "max_request_size": "1MiB"}));
        }
        let config = edit(config);
        Stack {
            envoy: config.start().await,
            config,
            upstream,
            redis,
        }
    }

    /// A stack shared by the tests that pass the same function as `edit`. They run at the same
    /// time, so each uses its own paths and keys, injects no faults and reads no counters.
    pub async fn shared(self, edit: impl FnOnce(Config) -> Config) -> Shared {
        clean_up_at_exit();
        assert_eq!(
            size_of_val(&edit),
            0,
            "pass a function, not a closure with state"
        );
        let id = (
            self.store,
            self.detached,
            self.placement.name,
            type_name_of_val(&edit),
        );
        let mut stacks = SHARED.lock().await;
        if let Some((_, stack)) = stacks.iter().find(|(other, _)| *other == id) {
            return Shared(stack.clone());
        }
        // An entry that stays means a start that failed, and each new try would wait as long.
        static STARTING: std::sync::Mutex<Vec<StackId>> = std::sync::Mutex::new(Vec::new());
        let failed_before = STARTING.lock().unwrap().contains(&id);
        assert!(
            !failed_before,
            "this stack did not start for an earlier test"
        );
        STARTING.lock().unwrap().push(id);
        // Tests run in the order of their names, so the oldest stack is done with.
        if stacks.len() == 3 {
            stacks.remove(0);
        }
        let stack = Arc::new(self.start(edit).await);
        STARTING.lock().unwrap().pop();
        stacks.push((id, stack.clone()));
        Shared(stack)
    }
}

type StackId = (Store, bool, &'static str, &'static str);

static SHARED: Mutex<Vec<(StackId, Arc<Stack>)>> = Mutex::const_new(Vec::new());

/// Stops the shared stacks and the spare Envoys, which no test owns.
pub(super) fn clean_up_at_exit() {
    extern "C" fn clean_up() {
        let stop = || {
            SHARED.try_lock().map(|mut stacks| stacks.clear()).ok();
            Spare::stop_all();
        };
        // The exiting thread has lost its thread-local storage.
        std::thread::spawn(stop).join().ok();
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: the handler is a plain function that lives as long as the process.
    REGISTERED.call_once(|| assert_eq!(unsafe { libc::atexit(clean_up) }, 0));
}

pub struct Stack {
    pub envoy: Envoy,
    /// Starting it again gives a second Envoy with the same service and store.
    pub config: Config,
    pub upstream: Upstream,
    pub redis: Option<Redis>,
}

impl Stack {
    pub async fn send(&self, request: &Request) -> Response {
        self.envoy.send(request).await
    }

    pub fn redis(&self) -> &Redis {
        self.redis.as_ref().expect("this setup has no Redis")
    }
}

pub struct Shared(Arc<Stack>);

impl Deref for Shared {
    type Target = Stack;

    fn deref(&self) -> &Stack {
        &self.0
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.envoy.process.print_log_tail();
        } else {
            self.envoy.assert_no_crash();
        }
    }
}

/// Makes a test `<suite>::<setup>::<function>` of each `async fn(Setup)` on each setup.
///
/// ```ignore
/// suite!(core_suite {
///     setups: {
///         memory: Setup::MEMORY,
///         #[tag(slow)] cluster: Setup::CLUSTER,
///     },
///     tests: { replay: [replays_a_204, #[tag(slow)] replays_a_binary_body] },
/// });
/// ```
///
/// `replay` is a module at the crate's root. Setups see the names in scope where this is called.
/// A test gets its own [tags](macro@crate::tag), and those of its setup.
#[macro_export]
#[expect(clippy::crate_in_macro_def, reason = "the tests are the caller's")]
macro_rules! suite {
    ($suite:ident {
        setups: { $($(#[tag $tags:tt])? $name:ident: $setup:expr),* $(,)? },
        tests: $tests:tt $(,)?
    }) => {
        mod $suite {
            use super::*;
            $(mod $name {
                use super::*;
                $crate::suite!(@setup [$($tags)?] $setup, $tests);
            })*
        }
    };
    (@setup $setup_tags:tt $setup:expr, {
        $($module:ident: [$($(#[tag $tags:tt])? $test:ident),* $(,)?]),* $(,)?
    }) => {
        $($($crate::suite!(@test $setup_tags [$($tags)?] $test, crate::$module::$test($setup));)*)*
    };
    (@test [$($setup_tags:tt)?] [$($tags:tt)?] $test:ident, $run:expr) => {
        $(#[$crate::tag $setup_tags])?
        $(#[$crate::tag $tags])?
        #[tokio::test]
        async fn $test() {
            $run.await;
        }
    };
}
