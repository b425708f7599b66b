//! What a server says of itself, in replies to `INFO` or `HELLO`.

use super::RedisValue;

#[derive(Debug, Default)]
pub struct Info {
    /// `None` if it did not say.
    pub is_primary: Option<bool>,
    /// Changes when a server restarts or is promoted, which is when it may have lost writes. It needs
    /// the section `server`, and with no replication id `persistence` too.
    pub server: Vec<u8>,
    /// It changes then too, but also for harmless reasons. The section `replication` is enough.
    pub replication_id: Option<Vec<u8>>,
    /// Those that are not still being sent a first copy.
    pub online_replicas: u8,
    /// Apache Kvrocks, which keeps its keys on disk and evicts none.
    pub is_kvrocks: bool,
    /// It takes `SET … IFEQ`, as Redis 8.4 and Valkey 8.1 do. It needs the section `server`.
    pub has_ifeq: bool,
    policy_evicts: Option<bool>,
    cap: Option<u64>,
    used: Option<u64>,
    evicted_keys: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Memory {
    pub may_evict: bool,
    /// Past 90% of its cap.
    pub is_nearly_full: bool,
    /// Since the server started.
    pub evicted_keys: u64,
}

impl Info {
    pub fn read<'a>(replies: impl IntoIterator<Item = &'a RedisValue>) -> Self {
        let mut info = Self::default();
        for reply in replies {
            let field = |name| reply.field(name).and_then(RedisValue::as_bytes);
            if let Some(role) = field("role") {
                info.take(b"role", role);
            }
            if let Some((server, version)) = field("server").zip(field("version")) {
                info.take(&[server, b"_version"].concat(), version);
            }
            for line in reply
                .as_bytes()
                .unwrap_or_default()
                .split(|byte| *byte == b'\n')
            {
                let colon = memchr::memchr(b':', line);
                if let Some((name, [_, value @ ..])) =
                    colon.and_then(|at| line.split_at_checked(at))
                {
                    info.take(name, value.trim_ascii());
                }
            }
        }
        info
    }

    /// From the sections `memory` and `stats`. `None` if they do not tell.
    pub fn memory(&self) -> Option<Memory> {
        if self.is_kvrocks {
            return Some(Memory::default());
        }
        let may_evict = self.policy_evicts? && self.cap != Some(0);
        Some(Memory {
            may_evict,
            is_nearly_full: may_evict && self.used? > self.cap? / 10 * 9,
            evicted_keys: self.evicted_keys.or((!may_evict).then_some(0))?,
        })
    }

    fn take(&mut self, name: &[u8], value: &[u8]) {
        let number = || str::from_utf8(value).ok()?.parse().ok();
        match name {
            b"role" => self.is_primary = Some(value == b"master"),
            b"master_replid" => self.replication_id = Some(value.into()),
            // Of these Kvrocks has only the last three. `last_bgsave_time` is its start, until a backup.
            b"run_id" | b"master_replid2" | b"process_id" | b"tcp_port" => {
                self.server.extend(value)
            }
            b"last_bgsave_time" if self.replication_id.is_none() => self.server.extend(value),
            b"redis_version" => self.has_ifeq |= version(value) >= Some((8, 4)),
            b"valkey_version" => self.has_ifeq |= version(value) >= Some((8, 1)),
            b"kvrocks_version" => self.is_kvrocks = true,
            b"maxmemory_policy" => self.policy_evicts = Some(value != b"noeviction"),
            b"maxmemory" => self.cap = number(),
            b"used_memory" => self.used = number(),
            b"evicted_keys" => self.evicted_keys = number(),
            [b's', b'l', b'a', b'v', b'e', b'0'..=b'9', ..] => {
                let mut fields = value.split(|byte| *byte == b',');
                let state = fields.find_map(|field| field.strip_prefix(b"state="));
                let is_online = state.is_none_or(|state| state == b"online");
                self.online_replicas = self.online_replicas.saturating_add(is_online.into());
            }
            _ => {}
        }
    }
}

/// Its first two numbers.
fn version(text: &[u8]) -> Option<(u32, u32)> {
    let mut numbers = str::from_utf8(text).ok()?.split('.').map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Info {
        Info::read(&[RedisValue::Bytes(text.replace(' ', "\r\n").into())])
    }

    #[test]
    fn a_replica_that_is_still_syncing_is_not_online() {
        let lines =
            "role:master slave0:ip=a,state=online slave1:ip=b,state=send_bulk slave_priority:1";
        assert_eq!(read(lines).online_replicas, 1);
    }

    #[test]
    fn only_newer_servers_have_ifeq() {
        for (text, has_ifeq) in [
            ("redis_version:8.2.9", false),
            ("redis_version:8.10.0", true),
            ("redis_version:7.2.4 valkey_version:8.0.1", false),
            ("redis_version:7.2.4 valkey_version:9.0.0", true),
            ("redis_version:4.0.0 kvrocks_version:2.14.0", false),
        ] {
            assert_eq!(read(text).has_ifeq, has_ifeq, "{text}");
        }
    }

    #[test]
    fn a_server_may_evict_only_with_a_cap_and_a_policy_that_does() {
        let memory = |text: &str| {
            let memory = read(text).memory()?;
            Some((memory.may_evict, memory.is_nearly_full))
        };
        let evicts = "maxmemory_policy:volatile-lru evicted_keys:0 used_memory:91";
        assert_eq!(
            memory(&format!("{evicts} maxmemory:100")),
            Some((true, true))
        );
        assert_eq!(
            memory(&format!("{evicts} maxmemory:200")),
            Some((true, false))
        );
        assert_eq!(
            memory(&format!("{evicts} maxmemory:0")),
            Some((false, false))
        );
        assert_eq!(memory("maxmemory_policy:noeviction"), Some((false, false)));
        assert_eq!(memory("kvrocks_version:2.14.0"), Some((false, false)));
        assert_eq!(memory(evicts), None);
        assert_eq!(memory("role:master"), None);
    }
}
