//! What Redis Cluster and Sentinel say about where a key lives.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::sync::Arc;

use crate::model::{RecordId, sort, sort_by};
use crate::store::resp::Reply;

const SLOTS: u16 = 16_384;

/// A Redis server, as `host:port`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Node(Arc<str>);

/// Stands for whatever Envoy's own cluster leads to: the primary, a Sentinel or any node.
pub const SEED: &str = "seed.invalid:1";

impl Node {
    pub fn seed() -> Self {
        Self(SEED.into())
    }

    /// The host goes into a request line, so only a name or an address will do.
    fn new(host: &[u8], port: u16) -> Option<Self> {
        let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b".-_:".contains(byte);
        if !(1..=253).contains(&host.len()) || !host.iter().all(is_plain) || port == 0 {
            return None;
        }
        let host = str::from_utf8(host).ok()?;
        let address = match host.contains(':') {
            true => format!("[{host}]:{port}"),
            false => format!("{host}:{port}"),
        };
        Some(Self(address.into()))
    }

    /// From an array that begins with a host and a port.
    fn read(reply: Reply) -> Option<Self> {
        let mut parts = elements(reply)?;
        let Reply::Bulk(host) = parts.next()? else {
            return None;
        };
        Self::new(host, number(parts.next()?)?)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// A callout's `:authority`. With `auto_sni`, Envoy pools connections by it, so each node has
    /// its own, and another `generation` gets new ones.
    pub fn authority(&self, generation: u64) -> String {
        let name = self.0.replace([':', '[', ']'], "_");
        format!("{name}.g{generation}")
    }
}

impl fmt::Display for Node {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self.as_str() {
            SEED => "the configured address",
            address => address,
        })
    }
}

/// Which primary has each slot.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Layout {
    /// In order.
    ranges: Vec<(RangeInclusive<u16>, Node)>,
    /// Every node of a cluster, replicas too, in order.
    pub members: Vec<Node>,
}

impl Layout {
    pub fn whole(primary: Node) -> Self {
        Self {
            ranges: vec![(0..=SLOTS - 1, primary)],
            members: Vec::new(),
        }
    }

    /// From `SENTINEL GET-MASTER-ADDR-BY-NAME`.
    pub fn of_sentinel(reply: Reply) -> Option<Self> {
        Node::read(reply).map(Self::whole)
    }

    /// From `CLUSTER SLOTS`. Slots whose primary announces no address are left out.
    pub fn of_cluster(reply: Reply) -> Option<Self> {
        let mut layout = Self::default();
        for range in elements(reply)? {
            let mut parts = elements(range)?;
            let slots = number(parts.next()?)?..=number(parts.next()?)?;
            let primary = Node::read(parts.next()?);
            layout.members.extend(primary.clone());
            layout.members.extend(parts.filter_map(Node::read));
            layout.ranges.extend(primary.map(|node| (slots, node)));
        }
        sort_by(&mut layout.ranges, |one, other| {
            one.0.start().cmp(other.0.start())
        });
        sort(&mut layout.members);
        layout.members.dedup();
        (!layout.ranges.is_empty()).then_some(layout)
    }

    pub fn primary_of(&self, namespace: &str, record: RecordId) -> Option<&Node> {
        match &self.ranges[..] {
            [(slots, only)] if slots.len() == usize::from(SLOTS) => Some(only),
            _ => self.owner_of(&record.store_key(namespace)),
        }
    }

    /// A namespace has no braces, so no key has a hash tag.
    fn owner_of(&self, key: &[u8]) -> Option<&Node> {
        let slot = crc16::State::<crc16::XMODEM>::calculate(key) % SLOTS;
        let index = self.ranges.partition_point(|range| *range.0.end() < slot);
        let (slots, node) = self.ranges.get(index)?;
        slots.contains(&slot).then_some(node)
    }

    pub fn has_primary(&self, node: &Node) -> bool {
        self.ranges.iter().any(|range| range.1 == *node)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Redirect {
    pub to: Node,
    /// The slot is on its way there, and only this command is to follow it.
    pub asking: bool,
}

impl Redirect {
    /// From an error such as `MOVED 3999 redis-2.internal:6379`.
    pub fn read(error: &[u8]) -> Option<Self> {
        let mut words = str::from_utf8(error).ok()?.split(' ');
        let code = words.next().filter(|it| ["MOVED", "ASK"].contains(it))?;
        let (host, port) = words.nth(1)?.rsplit_once(':')?;
        Some(Self {
            to: Node::new(host.as_bytes(), port.parse().ok()?)?,
            asking: code == "ASK",
        })
    }
}

/// From `SENTINEL MASTER`, which gives names and values in turn.
pub fn epoch_of(reply: Reply) -> Option<u64> {
    let mut rest = elements(reply)?.skip_while(|it| *it != Reply::Bulk(b"config-epoch"));
    number(rest.nth(1)?)
}

fn elements(reply: Reply<'_>) -> Option<impl Iterator<Item = Reply<'_>>> {
    match reply {
        Reply::Array(elements) => Some(elements.iter()),
        _ => None,
    }
}

pub fn number<T: FromStr>(reply: Reply) -> Option<T> {
    match reply {
        Reply::Line(digits) | Reply::Bulk(digits) => str::from_utf8(digits).ok()?.parse().ok(),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::resp::read_reply;

    fn cluster(text: &str) -> Option<Layout> {
        let bytes = text.replace(' ', "\r\n") + "\r\n";
        Layout::of_cluster(read_reply(&mut bytes.as_bytes()).unwrap())
    }

    #[test]
    fn a_key_goes_to_the_primary_of_its_slot_or_nowhere() {
        // CLUSTER KEYSLOT gives 12182 for foo, 5061 for bar and 866 for hello.
        let layout = cluster(
            "*3 *4 :12182 :16383 *4 $1 b :2 $2 id *0 *2 $3 ::1 :3 \
             *3 :0 :866 *2 $1 a :1 *3 :867 :12181 *2 $1 ? :4",
        );
        let layout = layout.unwrap();
        let primary = |key: &str| layout.owner_of(key.as_bytes()).map(Node::as_str);
        let primaries = ["foo", "bar", "hello"].map(primary);
        assert_eq!(primaries, [Some("b:2"), None, Some("a:1")]);
        let members: Vec<_> = layout.members.iter().map(Node::as_str).collect();
        assert_eq!(members, ["[::1]:3", "a:1", "b:2"]);
        assert_eq!(cluster("*0"), None);
    }

    #[test]
    fn a_redirect_names_a_host_and_nothing_else() {
        let read = |text: &str| Redirect::read(text.as_bytes()).map(|it| (it.to.0, it.asking));
        assert_eq!(read("MOVED 1 r-2.a:63"), Some(("r-2.a:63".into(), false)));
        assert_eq!(read("ASK 1 fe80::1:7"), Some(("[fe80::1]:7".into(), true)));
        for text in ["MOVED 1 :7", "MOVED 1 a/b:7", "MOVED 1 a:0", "ERR 1 a:7"] {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
