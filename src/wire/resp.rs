//! RESP2, Redis's wire format: writing commands, reading replies, and counting replies that pass by.

use std::ops::Range;

use idempotency_core::store::redis::RedisValue;

/// The longest status, error or length line.
const MAX_LINE: usize = 4096;
/// `CLUSTER SLOTS` nests four deep. This bounds the reader's recursion.
const MAX_DEPTH: u8 = 8;
/// The most in one call's replies: enough for a cluster in which each slot is a range of its own.
const MAX_VALUES: usize = 1 << 19;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed;

pub fn write_command(out: &mut Vec<u8>, words: &[&[u8]]) {
    write_length(out, b'*', words.len());
    for word in words {
        write_length(out, b'$', word.len());
        out.extend_from_slice(word);
        out.extend_from_slice(b"\r\n");
    }
}

fn write_length(out: &mut Vec<u8>, kind: u8, length: usize) {
    out.push(kind);
    out.extend_from_slice(itoa::Buffer::new().format(length).as_bytes());
    out.extend_from_slice(b"\r\n");
}

/// Takes whole replies from the front of some bytes.
pub struct Reader<'a> {
    pub rest: &'a [u8],
    values_left: usize,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self {
            rest: bytes,
            values_left: MAX_VALUES,
        }
    }

    pub fn read_all(mut self) -> Result<Vec<RedisValue>, Malformed> {
        std::iter::from_fn(|| (!self.rest.is_empty()).then(|| self.read())).collect()
    }

    pub fn read(&mut self) -> Result<RedisValue, Malformed> {
        self.read_within(MAX_DEPTH)
    }

    fn read_within(&mut self, depth: u8) -> Result<RedisValue, Malformed> {
        self.values_left = self.values_left.checked_sub(1).ok_or(Malformed)?;
        let line_end = memchr::memchr(b'\n', self.rest).ok_or(Malformed)?;
        match read_line(self.rest.split_off(..=line_end).ok_or(Malformed)?)? {
            ParsedLine::Whole(value) => Ok(value),
            ParsedLine::BulkFollows(size) => {
                let bulk = self.rest.split_off(..size).ok_or(Malformed)?;
                let bytes = bulk.strip_suffix(b"\r\n").ok_or(Malformed)?;
                Ok(RedisValue::Bytes(bytes.into()))
            }
            ParsedLine::ElementsFollow(count) => {
                let depth = depth.checked_sub(1).ok_or(Malformed)?;
                let elements = (0..count).map(|_| self.read_within(depth));
                elements.collect::<Result<_, _>>().map(RedisValue::List)
            }
        }
    }
}

enum ParsedLine {
    Whole(RedisValue),
    /// This many bytes, counting the line end after them.
    BulkFollows(usize),
    ElementsFollow(usize),
}

fn read_line(line: &[u8]) -> Result<ParsedLine, Malformed> {
    let line = line
        .strip_suffix(b"\r\n")
        .filter(|_| line.len() <= MAX_LINE);
    Ok(match line.ok_or(Malformed)? {
        b"$-1" | b"*-1" => ParsedLine::Whole(RedisValue::Nil),
        [b'+', ..] => ParsedLine::Whole(RedisValue::Status),
        [b':', digits @ ..] => ParsedLine::Whole(RedisValue::Integer(number(digits)?)),
        [b'-', text @ ..] => {
            ParsedLine::Whole(RedisValue::Error(String::from_utf8_lossy(text).into()))
        }
        [b'$', digits @ ..] => {
            ParsedLine::BulkFollows(number::<usize>(digits)?.checked_add(2).ok_or(Malformed)?)
        }
        [b'*', digits @ ..] => ParsedLine::ElementsFollow(number(digits)?),
        _ => return Err(Malformed),
    })
}

fn number<T: std::str::FromStr>(digits: &[u8]) -> Result<T, Malformed> {
    let text = str::from_utf8(digits).map_err(|_| Malformed)?;
    text.parse().map_err(|_| Malformed)
}

/// Counts replies in a stream that may be split anywhere, holding at most one line.
#[derive(Debug, Default)]
pub struct ReplyCounter {
    line: Vec<u8>,
    bulk_left: usize,
    /// How many elements of the open arrays, at any depth, have yet to begin.
    elements_left: usize,
}

impl ReplyCounter {
    /// How many replies end within the next `size` bytes. `read` gives those in a range, and
    /// is not asked for the inside of a long bulk string.
    pub fn feed<B: AsRef<[u8]>>(
        &mut self,
        size: usize,
        mut read: impl FnMut(Range<usize>) -> B,
    ) -> Result<usize, Malformed> {
        let (mut at, mut ended) = (0, 0);
        while at < size {
            if self.bulk_left > 0 {
                at += self.skip_bulk(size - at, &mut ended);
                continue;
            }
            let window = at..size.min(at + MAX_LINE);
            let bytes = read(window.clone());
            if bytes.as_ref().len() != window.len() {
                return Err(Malformed);
            }
            ended += self.scan(bytes.as_ref())?;
            at = window.end;
        }
        Ok(ended)
    }

    fn skip_bulk(&mut self, most: usize, ended: &mut usize) -> usize {
        let skipped = self.bulk_left.min(most);
        self.bulk_left -= skipped;
        *ended += usize::from(self.bulk_left == 0 && self.elements_left == 0);
        skipped
    }

    fn scan(&mut self, mut bytes: &[u8]) -> Result<usize, Malformed> {
        let mut ended = 0;
        while !bytes.is_empty() {
            if self.bulk_left > 0 {
                let skipped = self.skip_bulk(bytes.len(), &mut ended);
                bytes.split_off(..skipped).ok_or(Malformed)?;
                continue;
            }
            let taken = memchr::memchr(b'\n', bytes).map_or(bytes.len(), |end| end + 1);
            if self.line.len() + taken > MAX_LINE {
                return Err(Malformed);
            }
            self.line
                .extend_from_slice(bytes.split_off(..taken).ok_or(Malformed)?);
            if self.line.ends_with(b"\n") {
                self.elements_left = self.elements_left.saturating_sub(1);
                match read_line(&self.line)? {
                    ParsedLine::Whole(_) => {}
                    ParsedLine::BulkFollows(size) => self.bulk_left = size,
                    ParsedLine::ElementsFollow(count) => {
                        let left = self.elements_left.checked_add(count);
                        self.elements_left = left.ok_or(Malformed)?;
                    }
                }
                self.line.clear();
                ended += usize::from(self.is_between_replies());
            }
        }
        Ok(ended)
    }

    pub fn is_between_replies(&self) -> bool {
        self.line.is_empty() && self.bulk_left == 0 && self.elements_left == 0
    }
}
