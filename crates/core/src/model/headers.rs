//! HTTP headers or trailers. They are bytes, since Envoy lets values through that are not UTF-8.

use std::fmt;
use std::ops::Range;

/// Header lines in order, as bytes in one buffer. Names are lower case, as Envoy keeps them.
#[derive(Clone, Default)]
pub struct Headers {
    bytes: Vec<u8>,
    lines: Vec<(Range<usize>, Range<usize>)>,
}

impl Headers {
    /// Adopts a buffer, given where each name and value lies in it.
    pub fn from_parts(bytes: Vec<u8>, lines: Vec<(Range<usize>, Range<usize>)>) -> Self {
        Self { bytes, lines }
    }

    /// Copies the lines. It measures them first, so that it allocates only once for their bytes.
    pub fn from_lines<'a>(lines: impl Iterator<Item = (&'a [u8], &'a [u8])> + Clone) -> Self {
        let sizes = lines.clone().map(|(name, value)| name.len() + value.len());
        let (count, size) = sizes.fold((0, 0), |(count, sum), size| (count + 1, sum + size));
        let mut headers = Self::from_parts(Vec::with_capacity(size), Vec::with_capacity(count));
        lines.for_each(|(name, value)| headers.push(name, value));
        headers
    }

    pub fn push(&mut self, name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
        let line = (self.append(name.as_ref()), self.append(value.as_ref()));
        self.lines.push(line);
    }

    fn append(&mut self, text: &[u8]) -> Range<usize> {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(text);
        start..self.bytes.len()
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&[u8], &[u8])> + Clone {
        self.lines
            .iter()
            .map(|(name, value)| (slice(&self.bytes, name), slice(&self.bytes, value)))
    }

    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a [u8]> {
        (self.lines.iter())
            .filter(move |line| self.is(&line.0, name))
            .map(|line| slice(&self.bytes, &line.1))
    }

    /// The members of a header that is a comma-separated list.
    pub fn list<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a [u8]> {
        let members = self
            .all(name)
            .flat_map(|line| line.split(|byte| *byte == b','));
        members.map(<[u8]>::trim_ascii)
    }

    pub fn get(&self, name: &str) -> Option<&[u8]> {
        let line = self.lines.iter().find(|line| self.is(&line.0, name))?;
        Some(slice(&self.bytes, &line.1))
    }

    /// The length rules out most lines, without a look at their bytes.
    fn is(&self, range: &Range<usize>, name: &str) -> bool {
        range.end.wrapping_sub(range.start) == name.len()
            && slice(&self.bytes, range) == name.as_bytes()
    }

    pub fn number(&self, name: &str) -> Option<u64> {
        str::from_utf8(self.get(name)?).ok()?.parse().ok()
    }

    /// Envoy removes this header from any request that is not an upgrade.
    pub fn is_upgrade(&self) -> bool {
        self.get("upgrade").is_some()
    }

    /// By `Content-Type`, as Envoy judges it.
    pub fn is_grpc(&self) -> bool {
        let kind = self.get("content-type");
        let suffix = kind.and_then(|kind| kind.strip_prefix(b"application/grpc"));
        matches!(suffix, Some([] | [b'+', ..]))
    }

    pub fn remove(&mut self, name: &str) {
        self.retain(|other| other != name.as_bytes());
    }

    /// Keeps the lines whose names pass.
    pub fn retain(&mut self, keeps: impl Fn(&[u8]) -> bool) {
        self.lines.retain(|line| keeps(slice(&self.bytes, &line.0)));
    }

    /// The memory that they take.
    pub fn size(&self) -> usize {
        self.bytes.capacity() + size_of_val(self.lines.as_slice())
    }
}

fn slice<'a>(bytes: &'a [u8], range: &Range<usize>) -> &'a [u8] {
    bytes.get(range.clone()).unwrap_or_default()
}

impl<N: AsRef<[u8]>, V: AsRef<[u8]>> FromIterator<(N, V)> for Headers {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(lines: I) -> Self {
        let mut headers = Self::default();
        for (name, value) in lines {
            headers.push(name, value);
        }
        headers
    }
}

impl PartialEq for Headers {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl Eq for Headers {}

/// Names only: values can be credentials.
impl fmt::Debug for Headers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.iter().map(|line| String::from_utf8_lossy(line.0)))
            .finish()
    }
}
