//! Reads `multipart/form-data` bodies. Clients pick a new boundary for each attempt, so a
//! fingerprint takes the parts without it.

use httparse::Header;

/// The bytes around each boundary. `None` unless every parser would find these same parts.
pub fn pieces<'a>(content_type: &[u8], body: &'a [u8]) -> Option<Vec<&'a [u8]>> {
    let delimiter = [b"--", boundary(content_type)?].concat();
    let mut pieces = Vec::new();
    let mut start = 0;
    for at in memchr::memmem::find_iter(body, &delimiter) {
        let before = body.get(start..at)?;
        let starts_line = at == 0 || before.ends_with(b"\r\n");
        let follows_plain_delimiter = pieces.is_empty() || before.starts_with(b"\r\n");
        if !starts_line || !follows_plain_delimiter {
            return None;
        }
        pieces.push(before);
        start = at + delimiter.len();
    }
    let closing = body.get(start..)?;
    let mut epilogue = closing.strip_prefix(b"--")?.chunks(2);
    if pieces.is_empty() || !epilogue.all(|pair| pair == b"\r\n") {
        return None;
    }
    pieces.push(closing);
    Some(pieces)
}

/// The contents of the parts with this name. `None` unless every part's name can be read.
pub fn field<'a>(content_type: &[u8], body: &'a [u8], name: &str) -> Option<Vec<&'a [u8]>> {
    let pieces = pieces(content_type, body)?;
    let mut values = Vec::new();
    for piece in pieces.get(1..pieces.len() - 1)? {
        let part = piece.strip_prefix(b"\r\n")?;
        let mut lines = [httparse::EMPTY_HEADER; 16];
        let httparse::Status::Complete((start, lines)) =
            httparse::parse_headers(part, &mut lines).ok()?
        else {
            return None;
        };
        let is_disposition = |line: &&Header| line.name.eq_ignore_ascii_case("content-disposition");
        let disposition = lines.iter().find(is_disposition)?.value;
        if parameter(disposition, b"name=")? == name.as_bytes() {
            values.push(part.get(start..)?.strip_suffix(b"\r\n")?);
        }
    }
    Some(values)
}

fn boundary(content_type: &[u8]) -> Option<&[u8]> {
    let kind = content_type.split(|byte| *byte == b';').next()?;
    let is_form = (kind.trim_ascii()).eq_ignore_ascii_case(b"multipart/form-data");
    let boundary = is_form.then(|| parameter(content_type, b"boundary="))??;
    let is_plain = !boundary.is_empty() && !boundary.contains(&b'"') && !boundary.contains(&b'\\');
    is_plain.then_some(boundary)
}

/// The value after `lead` among a header's parameters. `None` unless it is given exactly once.
fn parameter<'a>(line: &'a [u8], lead: &[u8]) -> Option<&'a [u8]> {
    let parts = line.split(|byte| *byte == b';').skip(1);
    let mut values = parts.filter_map(|parameter| {
        let (name, value) = parameter.trim_ascii().split_at_checked(lead.len())?;
        name.eq_ignore_ascii_case(lead).then_some(value)
    });
    let (Some(value), None) = (values.next(), values.next()) else {
        return None;
    };
    Some(match value {
        [b'"', quoted @ .., b'"'] => quoted,
        bare => bare,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn form(boundary: &str, content: &str) -> Option<Vec<Vec<u8>>> {
        let content_type = format!("Multipart/Form-Data; charset=utf-8; Boundary=\"{boundary}\"");
        let body = format!("--{boundary}\r\nname: f\r\n\r\n{content}\r\n--{boundary}--\r\n");
        let pieces = pieces(content_type.as_bytes(), body.as_bytes())?;
        Some(pieces.into_iter().map(Vec::from).collect())
    }

    #[test]
    fn only_the_boundary_is_ignored() {
        assert_eq!(
            form("one", "file").unwrap(),
            form("----two", "file").unwrap()
        );
        assert_ne!(form("one", "file").unwrap(), form("one", "filf").unwrap());
    }

    #[test]
    fn a_boundary_inside_content_makes_the_body_plain_bytes() {
        assert_eq!(form("a", "x\r\n--ab"), None);
        assert_eq!(form("a", "x --a\r\n"), None);
        assert_eq!(form("a", "x\r\n--a--\r\ny"), None);
    }
}
