//! A safe face for libyaml, the parser under `serde_norway`, which hides where each node lies.
//!
//! The safe parsers do not fit: saphyr refuses brackets and quotes that are indented as Envoy
//! allows, and libyaml-safer panics on some bad files.

use std::ffi::{CStr, c_char};
use std::fmt;
use std::mem::MaybeUninit;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use unsafe_libyaml_norway as unsafe_yaml;

pub enum Event {
    /// A whole scalar or alias, or the start of a list or a mapping.
    Node(Head),
    /// Of a list or a mapping.
    End,
}

/// All that is known of a node before its children are read.
pub struct Head {
    pub kind: Kind,
    pub anchor: Option<String>,
    pub tag: Option<String>,
    /// A scalar without quotes, or a list or mapping without brackets.
    pub is_bare: bool,
}

#[derive(PartialEq)]
pub enum Kind {
    Scalar(String),
    Alias(String),
    List,
    Mapping,
}

#[derive(Debug)]
pub struct SyntaxError(String);

impl fmt::Display for SyntaxError {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for SyntaxError {}

/// Gives `visit` each event with its place in `source`, until one of the two fails.
pub fn each(source: &str, mut visit: impl FnMut(Event, Range<usize>) -> Result<()>) -> Result<()> {
    let (mut parser, mut raw) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    let parser = parser.as_mut_ptr();
    let (mut result, mut is_done) = (Ok(()), false);
    // SAFETY: the parser stays in place and `source` outlives it. It and each event are read only
    // once libyaml has filled them, and are deleted once.
    unsafe {
        ensure!(
            unsafe_yaml::yaml_parser_initialize(parser).ok,
            "out of memory"
        );
        unsafe_yaml::yaml_parser_set_encoding(parser, unsafe_yaml::YAML_UTF8_ENCODING);
        unsafe_yaml::yaml_parser_set_input_string(parser, source.as_ptr(), source.len() as u64);
        while result.is_ok() && !is_done {
            if !unsafe_yaml::yaml_parser_parse(parser, raw.as_mut_ptr()).ok {
                let failed = &*parser;
                let problem = text(failed.problem.cast()).unwrap_or_default();
                let (line, column) = (failed.problem_mark.line + 1, failed.problem_mark.column + 1);
                result = Err(SyntaxError(format!("line {line} column {column}: {problem}")).into());
                break;
            }
            let raw = raw.assume_init_mut();
            is_done = raw.type_ == unsafe_yaml::YAML_STREAM_END_EVENT;
            if let Some(event) = copy(raw) {
                let span = raw.start_mark.index as usize..raw.end_mark.index as usize;
                result =
                    visit(event, span).with_context(|| format!("line {}", raw.start_mark.line + 1));
            }
            unsafe_yaml::yaml_event_delete(raw);
        }
        unsafe_yaml::yaml_parser_delete(parser);
    }
    result
}

/// # Safety
/// `start` must be null, or lead to text that ends in a NUL.
unsafe fn text(start: *const c_char) -> Option<String> {
    // SAFETY: as the caller promises.
    (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) }.to_string_lossy().into())
}

/// # Safety
/// `raw` must be as the parser left it.
unsafe fn copy(raw: &unsafe_yaml::yaml_event_t) -> Option<Event> {
    // SAFETY: the type says which member of `data` is set. Names are null or end in a NUL.
    unsafe {
        let node = |kind, anchor: *mut u8, tag: *mut u8, is_bare| {
            Some(Event::Node(Head {
                kind,
                anchor: text(anchor.cast()),
                tag: text(tag.cast()),
                is_bare,
            }))
        };
        match raw.type_ {
            unsafe_yaml::YAML_ALIAS_EVENT => {
                let (name, none) = (text(raw.data.alias.anchor.cast())?, std::ptr::null_mut());
                node(Kind::Alias(name), none, none, true)
            }
            unsafe_yaml::YAML_SCALAR_EVENT => {
                let scalar = raw.data.scalar;
                let bytes = std::slice::from_raw_parts(scalar.value, scalar.length as usize);
                let kind = Kind::Scalar(String::from_utf8_lossy(bytes).into());
                let is_bare = scalar.style == unsafe_yaml::YAML_PLAIN_SCALAR_STYLE;
                node(kind, scalar.anchor, scalar.tag, is_bare)
            }
            unsafe_yaml::YAML_SEQUENCE_START_EVENT => {
                let list = raw.data.sequence_start;
                let is_bare = list.style != unsafe_yaml::YAML_FLOW_SEQUENCE_STYLE;
                node(Kind::List, list.anchor, list.tag, is_bare)
            }
            unsafe_yaml::YAML_MAPPING_START_EVENT => {
                let mapping = raw.data.mapping_start;
                let is_bare = mapping.style != unsafe_yaml::YAML_FLOW_MAPPING_STYLE;
                node(Kind::Mapping, mapping.anchor, mapping.tag, is_bare)
            }
            unsafe_yaml::YAML_SEQUENCE_END_EVENT | unsafe_yaml::YAML_MAPPING_END_EVENT => {
                Some(Event::End)
            }
            _ => None,
        }
    }
}
