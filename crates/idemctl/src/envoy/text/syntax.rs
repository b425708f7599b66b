//! A YAML or JSON text as a tree of nodes, each with its place in the text and its value.
//!
//! Values are read as Envoy reads them, to which `yes` is a boolean and `1.10` is text. The limits
//! are checked as the tree grows, before any alias is expanded.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use bytesize::{ByteSize, MIB};
use serde_norway::value::{Tag, TaggedValue};
use serde_norway::{Mapping, Number, Value};

use super::events::{self, Event, Head, Kind};

/// Of the file, and of its text once aliases are expanded.
pub const MAX_SIZE: ByteSize = ByteSize(16 * MIB);
/// As deep as the JSON reader goes.
const MAX_DEPTH: usize = 127;
const MAX_VALUES: usize = 1_000_000;

pub struct Node {
    pub head: Head,
    /// From its anchor or tag, if it has one, to its last character.
    pub span: Range<usize>,
    /// A list's items, a mapping's keys and values in turn, or the node that an alias names.
    pub children: Vec<Rc<Node>>,
    size: Size,
}

/// With aliases expanded.
#[derive(Clone, Copy, Default)]
struct Size {
    values: usize,
    bytes: usize,
    depth: usize,
}

#[derive(Default)]
struct Builder {
    roots: Vec<Rc<Node>>,
    /// The lists and mappings that have not ended yet.
    open: Vec<Node>,
    anchors: HashMap<String, Rc<Node>>,
    total: Size,
}

/// The root of each document.
pub fn parse(text: &str) -> Result<Vec<Rc<Node>>> {
    let mut builder = Builder::default();
    events::each(text, |event, span| match event {
        // A block scalar's span runs on to the next line that has text.
        Event::Node(head) => {
            builder.start(head, span.start..span.start + text[span].trim_end().len())
        }
        Event::End => builder.end(span.end),
    })?;
    Ok(builder.roots)
}

/// Of the first document that is not empty.
pub fn root(text: &str) -> Result<Option<Rc<Node>>> {
    Ok(parse(text)?.into_iter().find(|root| !root.span.is_empty()))
}

pub fn values(nodes: &[Rc<Node>]) -> Result<Vec<Value>> {
    nodes.iter().map(|node| node.value()).collect()
}

impl Builder {
    fn start(&mut self, head: Head, span: Range<usize>) -> Result<()> {
        let mut children = Vec::new();
        let mut size = Size {
            values: 1,
            bytes: head.tag.as_ref().map_or(0, String::len),
            depth: 0,
        };
        match &head.kind {
            Kind::Scalar(text) => size.bytes += text.len(),
            Kind::List | Kind::Mapping => size.depth = 1,
            Kind::Alias(name) => {
                let target = self.anchors.get(name).with_context(|| {
                    format!(
                        "the alias *{name} has no anchor before it, or is inside its own anchor"
                    )
                })?;
                size = target.size;
                children.push(target.clone());
            }
        }
        self.count(size)?;
        let node = Node {
            head,
            span,
            children,
            size,
        };
        match node.head.kind {
            Kind::List | Kind::Mapping => self.open.push(node),
            _ => self.attach(node),
        }
        Ok(())
    }

    fn end(&mut self, at: usize) -> Result<()> {
        let mut node = self.open.pop().context("an end with no start")?;
        let last = node.children.last().filter(|_| node.head.is_bare);
        node.span.end = last.map_or(at, |last| last.span.end);
        self.attach(node);
        Ok(())
    }

    fn attach(&mut self, node: Node) {
        let node = Rc::new(node);
        let Some(parent) = self.open.last_mut() else {
            self.anchors.clear();
            return self.roots.push(node);
        };
        if let Some(name) = &node.head.anchor {
            self.anchors.insert(name.clone(), node.clone());
        }
        parent.size.values += node.size.values;
        parent.size.bytes += node.size.bytes;
        parent.size.depth = parent.size.depth.max(node.size.depth + 1);
        parent.children.push(node);
    }

    fn count(&mut self, size: Size) -> Result<()> {
        self.total.values += size.values;
        self.total.bytes += size.bytes;
        ensure!(
            self.open.len() + size.depth <= MAX_DEPTH,
            "it is nested more than {MAX_DEPTH} levels deep"
        );
        ensure!(
            self.total.values <= MAX_VALUES,
            "it has more than {MAX_VALUES} keys and values, with aliases expanded"
        );
        ensure!(
            self.total.bytes as u64 <= MAX_SIZE.0,
            "it has more than {MAX_SIZE} of text, with aliases expanded"
        );
        Ok(())
    }
}

impl Node {
    /// With aliases and merge keys expanded, and `!ignore` entries dropped.
    pub fn value(&self) -> Result<Value> {
        let value = match &self.head.kind {
            Kind::Scalar(text) if self.head.is_bare && self.head.tag.is_none() => unquoted(text),
            Kind::Scalar(text) => text.as_str().into(),
            Kind::Alias(_) => self.children[0].value()?,
            Kind::List => values(&self.children)?.into(),
            Kind::Mapping => self.mapping()?,
        };
        Ok(
            match self
                .head
                .tag
                .as_deref()
                .and_then(|tag| tag.strip_prefix('!'))
            {
                None | Some("") => value,
                Some(name) => Value::Tagged(Box::new(TaggedValue {
                    tag: Tag::new(name),
                    value,
                })),
            },
        )
    }

    fn mapping(&self) -> Result<Value> {
        let mut fields = Mapping::with_capacity(self.entries().len());
        let is_kept = |[key, _]: &&[Rc<Node>; 2]| key.head.tag.as_deref() != Some("!ignore");
        for [key, value] in self.entries().iter().filter(is_kept) {
            let name = key
                .text()
                .map_or_else(|| key.value(), |name| Ok(name.into()))?;
            let is_new = fields.insert(name, value.value()?).is_none();
            ensure!(
                is_new,
                "a mapping has the key {:?} twice",
                key.text().unwrap_or_default()
            );
        }
        let mut mapping = Value::Mapping(fields);
        if self.entry("<<").is_some() {
            mapping.apply_merge()?;
        }
        Ok(mapping)
    }

    pub fn text(&self) -> Option<&str> {
        match &self.head.kind {
            Kind::Scalar(text) => Some(text),
            _ => None,
        }
    }

    /// A mapping's keys and values.
    pub fn entries(&self) -> &[[Rc<Node>; 2]] {
        match self.head.kind {
            Kind::Mapping => self.children.as_chunks().0,
            _ => &[],
        }
    }

    pub fn entry(&self, name: &str) -> Option<&[Rc<Node>; 2]> {
        self.entries()
            .iter()
            .find(|[key, _]| key.text() == Some(name))
    }

    pub fn has_merge_key(&self) -> bool {
        self.entry("<<").is_some() || self.children.iter().any(|child| child.has_merge_key())
    }
}

/// What a scalar means without quotes.
pub fn unquoted(text: &str) -> Value {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "true" | "True" | "TRUE" | "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" => {
            true.into()
        }
        "false" | "False" | "FALSE" | "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" => {
            false.into()
        }
        _ => match text.parse::<Number>() {
            Ok(number) if !number.is_f64() || number.to_string() == text => Value::Number(number),
            _ => text.into(),
        },
    }
}
