//! Changes a config's text so that it means a new value, and leaves every other line as it was.

use std::collections::HashMap;
use std::ops::Range;

use serde_norway::{Mapping, Value};

use super::events::Kind;
use super::render::{self, indent};
use super::syntax::{self, Node};

/// An edit under an anchor also changes its aliases, which the next round puts right.
const ROUNDS: usize = 4;

/// A part of a text, and what takes its place.
type Edit = (Range<usize>, String);

/// `None` if the text cannot be edited, as when an anchor that is in use would have to go.
pub fn apply(source: &str, wanted: &Value, is_json: bool) -> Option<String> {
    let content = source.trim_start_matches('\u{feff}');
    let mut text = content.to_owned();
    for round in 0..=ROUNDS {
        // Envoy takes no merge key, so a file that has one must be written out.
        let root = syntax::root(&text)
            .ok()
            .flatten()
            .filter(|root| !root.has_merge_key());
        let present = match is_json {
            true => serde_json::from_str(&text).ok()?,
            false => root.as_ref()?.value().ok()?,
        };
        if present == *wanted {
            // Readers of JSON may refuse a byte order mark.
            let mark = &source[..source.len() - content.len()];
            return Some([if is_json { "" } else { mark }, &text].concat());
        }
        let mut patch = Patch {
            text: &text,
            is_json,
            spares_aliases: round == 0,
            edits: Vec::new(),
        };
        patch.collection(&*root?, &present, wanted)?;
        text = splice(&text, patch.edits);
        // A block scalar that has been added at the end needs its line break.
        if !is_json && !text.ends_with('\n') {
            text.push('\n');
        }
    }
    None
}

/// Makes the edits, with the kind of line break that the text has.
pub fn splice(text: &str, mut edits: Vec<Edit>) -> String {
    let line_break = if text.contains("\r\n") { "\r\n" } else { "\n" };
    edits.sort_by_key(|(span, _)| span.start);
    let (mut out, mut copied) = (String::new(), 0);
    for (span, new) in edits {
        out += &text[copied..span.start.max(copied)];
        out += &new.replace('\n', line_break);
        copied = span.end.max(copied);
    }
    out + &text[copied..]
}

struct Patch<'a> {
    text: &'a str,
    is_json: bool,
    spares_aliases: bool,
    edits: Vec<Edit>,
}

impl Patch<'_> {
    /// `None` if the node must be written anew.
    fn collection(&mut self, node: &Node, old: &Value, new: &Value) -> Option<()> {
        let earlier = self.edits.len();
        let done = match (&node.head.kind, old, new) {
            _ if old == new => Some(()),
            (Kind::Alias(_), ..) if self.spares_aliases => Some(()),
            (Kind::Mapping, Value::Mapping(old), Value::Mapping(new)) => {
                self.mapping(node, old, new)
            }
            (Kind::List, Value::Sequence(old), Value::Sequence(new)) => self.list(node, old, new),
            _ => None,
        };
        if done.is_none() {
            self.edits.truncate(earlier);
        }
        done
    }

    fn mapping(&mut self, node: &Node, old: &Mapping, new: &Mapping) -> Option<()> {
        let (first, last) = (node.children.first()?, node.children.last()?);
        for name in old.keys().filter(|name| !new.contains_key(name)) {
            let [key, value] = node.entry(name.as_str()?)?;
            self.remove(node, key.span.start..value.span.end)?;
        }
        let mut added = Vec::new();
        for (name, value) in new
            .iter()
            .filter(|(name, value)| old.get(name) != Some(value))
        {
            let Some(([key, child], before)) = node.entry(name.as_str()?).zip(old.get(name)) else {
                added.push((name, value));
                continue;
            };
            if self.collection(child, before, value).is_none() {
                let entry = self.entry(node, name, value, key.span.start);
                let entry = match &child.head.anchor {
                    Some(anchor) => entry.replacen(':', &format!(": &{anchor}"), 1),
                    None => entry,
                };
                self.edits.push((key.span.start..child.span.end, entry));
            }
        }
        for (name, value) in added {
            let entry = self.entry(node, name, value, first.span.start);
            match node.head.is_bare {
                true => self.insert_lines(last.span.end, first.span.start, &entry),
                // At the front, it needs no comma on a line that is there.
                false if self.starts_line(first.span.start) => self.insert_flow(first, entry),
                false => self.insert(last.span.end, format!(", {entry}")),
            }
        }
        Some(())
    }

    fn list(&mut self, node: &Node, old: &[Value], new: &[Value]) -> Option<()> {
        let mut next = 0;
        for (place, value) in align(old, new).into_iter().zip(new) {
            let Some(index) = place else {
                self.insert_item(node, next, value)?;
                continue;
            };
            for gone in node.children.get(next..index)? {
                self.remove(node, self.dash(gone)?..gone.span.end)?;
            }
            let child = node.children.get(index)?;
            if self.collection(child, &old[index], value).is_none() {
                let item = self.item(node, value, child.span.start);
                self.edits.push((child.span.clone(), item));
            }
            next = index + 1;
        }
        for gone in node.children.get(next..)? {
            self.remove(node, self.dash(gone)?..gone.span.end)?;
        }
        Some(())
    }

    /// Puts a new item before the one at `index`, or last.
    fn insert_item(&mut self, list: &Node, index: usize, value: &Value) -> Option<()> {
        let (first, last) = (list.children.first()?, list.children.last()?);
        if list.head.is_bare {
            let dash = self.dash(first)?;
            let after = match index.checked_sub(1) {
                Some(earlier) => list.children[earlier].span.end,
                None => self.above_comments(dash)?,
            };
            let item = indent(&render::item(value), self.column(dash) + 2);
            self.insert_lines(after, dash, &format!("- {item}"));
            return Some(());
        }
        let item = self.flow(value, first.span.start);
        match list.children.get(index) {
            Some(later) => self.insert_flow(later, item),
            None => self.insert(last.span.end, self.separator(last) + &item),
        }
        Some(())
    }

    /// For a place in `parent` that is as far right as `at`.
    fn entry(&self, parent: &Node, name: &Value, value: &Value, at: usize) -> String {
        match parent.head.is_bare {
            true => indent(&render::entry(name, value), self.column(at)),
            false => format!("{}: {}", self.flow(name, at), self.flow(value, at)),
        }
    }

    fn item(&self, parent: &Node, value: &Value, at: usize) -> String {
        match parent.head.is_bare {
            true => indent(&render::item(value), self.column(at)),
            false => self.flow(value, at),
        }
    }

    fn flow(&self, value: &Value, at: usize) -> String {
        if !self.is_json {
            render::flow(value)
        } else if self.starts_line(at) {
            let json = serde_json::to_string_pretty(value).unwrap_or_default();
            indent(&json, self.column(at))
        } else {
            serde_json::to_string(value).unwrap_or_default()
        }
    }

    fn insert(&mut self, at: usize, new: String) {
        self.edits.push((at..at, new));
    }

    fn insert_flow(&mut self, before: &Node, new: String) {
        self.insert(before.span.start, new + &self.separator(before));
    }

    /// Below the line that has `after`, and as far right as `like`.
    fn insert_lines(&mut self, after: usize, like: usize, lines: &str) {
        self.insert(
            self.line_end(after),
            indent("\n", self.column(like)) + lines,
        );
    }

    fn separator(&self, neighbour: &Node) -> String {
        match self.starts_line(neighbour.span.start) {
            true => indent(",\n", self.column(neighbour.span.start)),
            false => ", ".into(),
        }
    }

    /// Only whole lines can go.
    fn remove(&mut self, parent: &Node, span: Range<usize>) -> Option<()> {
        let start = self
            .end_of_line_above(span.start)
            .filter(|_| parent.head.is_bare)?;
        self.edits
            .push((start..self.line_end(span.end), String::new()));
        Some(())
    }

    fn dash(&self, item: &Node) -> Option<usize> {
        let before = self.text[..item.span.start].trim_end().strip_suffix('-')?;
        Some(before.len())
    }

    /// The end of the line above those comments that stand directly over `at`.
    fn above_comments(&self, at: usize) -> Option<usize> {
        let end = self.end_of_line_above(at)?;
        let line = self.text[end - self.column(end)..end].trim_start();
        match line.starts_with('#') {
            true => self.above_comments(end - line.len()),
            false => Some(end),
        }
    }

    /// `None` unless `at` starts its line.
    fn end_of_line_above(&self, at: usize) -> Option<usize> {
        let above = self.text[..at]
            .trim_end_matches([' ', '\t'])
            .strip_suffix('\n')?;
        Some(above.trim_end_matches('\r').len())
    }

    fn starts_line(&self, at: usize) -> bool {
        self.end_of_line_above(at).is_some()
    }

    fn column(&self, at: usize) -> usize {
        at - self.text[..at]
            .rfind('\n')
            .map_or(0, |line_break| line_break + 1)
    }

    fn line_end(&self, at: usize) -> usize {
        self.text[at..]
            .find(['\r', '\n'])
            .map_or(self.text.len(), |length| at + length)
    }
}

/// For each new item, the old one that it is or has come from. They keep their order.
fn align(old: &[Value], new: &[Value]) -> Vec<Option<usize>> {
    // Hashing a lone item would be wasted, and a lone listener may hold all of a config.
    if let ([_], [_]) = (old, new) {
        return vec![Some(0)];
    }
    let (in_old, in_new): (HashMap<_, _>, HashMap<_, _>) =
        (old.iter().zip(0..).collect(), new.iter().zip(0..).collect());
    let names: HashMap<_, _> = new.iter().map(|item| &item["name"]).zip(0..).collect();
    let comes_after = |places: &HashMap<&Value, usize>, value: &Value, index: usize| {
        places.get(value).is_some_and(|last| *last > index)
    };
    let mut next = 0;
    let place = |(index, item): (usize, &Value)| {
        while let Some(candidate) = old.get(next) {
            let is_same = candidate == item;
            if !is_same && comes_after(&in_new, candidate, index) {
                return None;
            }
            // An item that stays as it is has not come from one before it, which is then gone.
            let stays = comes_after(&in_old, item, next);
            if is_same || (!stays && candidate["name"] == item["name"]) {
                next += 1;
                return Some(next - 1);
            } else if !stays && comes_after(&names, &candidate["name"], index) {
                return None;
            }
            next += 1;
        }
        None
    };
    new.iter().enumerate().map(place).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn patched(before: &str, after: &str) -> String {
        let is_json = before.starts_with('{');
        apply(before, &super::super::parse(after).unwrap(), is_json).expect(before)
    }

    #[test]
    fn only_what_changes_is_written() {
        for (before, after) in [
            (
                "# é\na:   'x' # why\nb:\n    # first\n    - name: m\n      v: 1\n\nc: {d: yes}",
                "# é\na:   'x' # why\nb:\n    - name: l\n    # first\n    - name: m\n      v: 2\n      \
                 w: \"no\"\n    - name: o\n\nc: {d: yes, e: [1]}\nf: |\n  g\n  h\n",
            ),
            (
                "a:\r\n  b: |\r\n    c\r\nd: 1\r\ne: 2\r\n",
                "a:\r\n  b: |\r\n    c\r\n  f: 1s\r\ne: 2\r\n",
            ),
            ("a: &x\n  b: 1\nc: *x\n", "a: &x\n  b: 1\n  d: 2\nc: *x\n"),
            (
                "a: &x\n  b: 1\nc: *x\n",
                "a: &x\n  b: 1\n  d: 2\nc: {b: 1}\n",
            ),
            (
                "{\n  \"a\": [\n    1\n  ]\n}",
                "{\n  \"b\": {\n    \"c\": true\n  },\n  \"a\": [\n    1,\n    2\n  ]\n}",
            ),
        ] {
            assert_eq!(patched(before, after).trim_end(), after.trim_end());
        }
    }
}
