//! Writes a copy as a YAML alias of its original, so that the user has one to maintain.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use serde_norway::Value;

use super::events::Kind;
use super::syntax::{self, Node};

/// Two parts of one document that are equal, each the value of a key. The original comes first.
pub struct Link<'a> {
    /// For the anchor, unless the original has one.
    pub name: String,
    pub original: &'a Value,
    pub copy: &'a Value,
}

/// The key and the node that each value of a document is written with, by the value's address.
type Entries<'a> = HashMap<*const Value, &'a [Rc<Node>; 2]>;

/// `source` is the text of `document`. `None` if an original is not written out where it stands.
pub fn apply(source: &str, document: &Value, links: &[Link]) -> Option<String> {
    let text = source.trim_start_matches('\u{feff}');
    let root = syntax::root(text).ok()??;
    let (mut entries, mut anchors) = (Entries::new(), HashSet::new());
    index(&root, document, &mut entries, &mut anchors);
    let mut edits = Vec::new();
    for link in links {
        let [key, original] = entries.get(&std::ptr::from_ref(link.original))?;
        let name = match (&original.head.kind, &original.head.anchor) {
            (Kind::Alias(name), _) | (_, Some(name)) => name.clone(),
            (_, None) => {
                let mut names = (0..).map(|count| "_".repeat(count) + &link.name);
                let name = names.find(|name| anchors.insert(name.clone()))?;
                let after_colon = key.span.end + text[key.span.end..].find(':')? + 1;
                edits.push((after_colon..after_colon, format!(" &{name}")));
                name
            }
        };
        let [key, copy] = entries.get(&std::ptr::from_ref(link.copy))?;
        edits.push((key.span.end..copy.span.end, format!(": *{name}")));
    }
    let edited = super::patch::splice(text, edits);
    let byte_order_mark = &source[..source.len() - text.len()];
    (super::parse(&edited).ok()? == *document).then(|| [byte_order_mark, &edited].concat())
}

fn index<'a>(
    node: &'a Node,
    value: &Value,
    entries: &mut Entries<'a>,
    anchors: &mut HashSet<String>,
) {
    anchors.extend(node.head.anchor.clone());
    for entry @ [key, child] in node.entries() {
        if let Some(field) = key.text().and_then(|name| value.get(name)) {
            entries.insert(field, entry);
            index(child, field, entries, anchors);
        }
    }
    if let (Kind::List, Value::Sequence(items)) = (&node.head.kind, value) {
        for (child, item) in node.children.iter().zip(items) {
            index(child, item, entries, anchors);
        }
    }
}
