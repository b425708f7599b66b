//! The date on which a client says that it first sent a request.

use std::time::UNIX_EPOCH;

use super::{Headers, Millis};

/// How far a client's clock may be ahead.
const MAX_LEAD: Millis = 300_000;

/// Unix time, or `None` if the request does not say. An error is the cause of its refusal.
pub fn read(headers: &Headers, name: &str, now: Millis) -> Result<Option<Millis>, String> {
    let mut lines = headers.all(name).map(<[u8]>::trim_ascii);
    let Some(line) = lines.next() else {
        return Ok(None);
    };
    let date = unix_time(line).filter(|_| lines.all(|other| other == line));
    match date {
        None => Err(format!(
            "The {name} header is not one HTTP date, such as Sun, 06 Nov 1994 08:49:37 GMT."
        )),
        Some(date) if date > now.saturating_add(MAX_LEAD) => Err(format!(
            "The date in the {name} header is over five minutes ahead."
        )),
        date => Ok(date),
    }
}

fn unix_time(http_date: &[u8]) -> Option<Millis> {
    let date = httpdate::parse_http_date(str::from_utf8(http_date).ok()?).ok()?;
    Some(date.duration_since(UNIX_EPOCH).ok()?.as_secs() * 1000)
}
