//! A record's payload, which is all of it but the stamp, and the reference for the stored format.
//!
//! Format 3 is written, and 1 and 2 are read. Each record is one Redis string named
//! `<namespace>:<id>`, always with an expiry. The id is 64 hex digits in lower case, and
//! `model/identity.rs` says how it is made. The memory store holds the same bytes.
//!
//! # Changing the format
//!
//! Records outlive an upgrade, and old and new modules share a store. Give anything new a new
//! field, which older readers can safely ignore. `tests/golden/` holds records of each format.
//! Never rewrite those files: if a test there fails, undo the change.
//!
//! # The bytes
//!
//! | Part | Bytes | Value |
//! |---|---|---|
//! | Format version | 1 | `03` |
//! | State | 1 | A letter |
//! | Owner's token | 16 | Random |
//! | Protection | 1 | `00` plain, `01` signed, `02` encrypted |
//! | Key `id`, if protected | 1 + n | Its length and text |
//! | Nonce, if protected | 24 | Random |
//! | Payload | any | Ciphertext if encrypted |
//! | Tag, if protected | 16 | Poly1305 |
//!
//! The first 18 bytes are the **stamp**, which is all that a store interprets. Both kinds of
//! protection are XChaCha20-Poly1305. The associated data is the Redis key's name and every byte
//! before the payload. Signing adds the payload to it, and encrypts nothing.
//!
//! The payload is a list of fields, each its number, its length and its bytes, and then `00`.
//! Numbers of fields and lengths are unsigned LEB128. An empty field is left out. A value that is a
//! number is little-endian, without zeros at its end. **A reader skips a field that it does not
//! know, and keeps it when it rewrites the record**, unless it erases it.
//!
//! | Field | Value |
//! |---|---|
//! | 1 | The key's digest: the first 16 bytes of the hash of `key alone` and the key |
//! | 2 to 9 | Texts: the `label`, host, path without its query, Envoy's cluster, method, scheme, Envoy's route name and `x-request-id`. One whose value is the key is left empty |
//! | 10 | The run's id, 16 bytes |
//! | 11, 12 | The fingerprint, and its algorithm: 0 is SHA-256, and 1 has BLAKE3 inside it. No request can be compared with any other, so it gets `record-unreadable` |
//! | 13 | The digest of the credentials, 16 bytes, unless the caller was named |
//! | 14 | A CRC-32 of the body, or of a long one's BLAKE3 hash, seeded with the key, by which a followed redirect is known |
//! | 15 to 17 | The attempt, from 1; the start in Unix ms, shown only to operators; and `ttl` in ms |
//! | 18 to 20 | Flags: observe mode; the run was made with a lookup in force; the response is a lookup's |
//! | 21 | In an unknown record, the milliseconds that its key had left when it was written. Its age follows, by the store's clock |
//! | 22 | The history: the last eight attempts and changes, each a list of fields |
//! | 23 to 25 | In a reservation: its record's id, and digests of the sources that named its caller and of its JWT's issuer and subject |
//! | 26 to 29 | The response: status in two bytes, headers, trailers (up to 8 KiB) and body |
//! | 30 | Flag: the store lost the record, and a journal restored it |
//!
//! | Field of the history | Value |
//! |---|---|
//! | 1 | What happened, from 1: running, completed, not kept, unknown, freed, resolve, release, erase, restored |
//! | 2 to 4 | Unix ms, the run's id, and the status in two bytes |
//! | 5 | Why the outcome is unknown, from 1: timeout, reset, a status, a lapsed lease, a hang-up, a redirect |
//! | 6, 7 | Who made a change, and why |
//!
//! Headers are a count, and then each name and value. A name is `00` and its text, or `01` and its
//! number in the fixed list in `lines.rs`. Texts and values start with their length.
//!
//! A text has at most 256 bytes; a longer one ends in `~` and a digest. A record holds no
//! credential, request body or key. But a key that can be guessed can be confirmed from its digest,
//! and a path can be private, so consider encryption.
//!
//! Another version, state or protection, a repeated field, a byte left over, or a response that
//! does not fit the state makes a record unreadable.
//!
//! # Earlier formats
//!
//! They differ in the version byte and the payload, which is in postcard's encoding. Whoever
//! changes such a record writes format 3.
//!
//! Format 1 has the fingerprint; the attempt, start and `ttl`; `01` in observe mode, else `00`; and
//! then `00`, or `01` and a response's status, headers and body.
//!
//! Format 2 has details, then format 1's payload, then the trailers. The details are:
//!
//! 1. The run's id and the key's digest, each `00`, or `01` and 16 bytes.
//! 2. Six texts: the method, host, path, route name, `x-request-id` and `label`.
//! 3. The number that is field 21 above.
//! 4. A count of changes. Each is `00` resolve, `01` release or `02` erase; who; Unix ms; and why.
//!
//! # States
//!
//! | State | Response held | Expires after |
//! |---|---|---|
//! | `R` running | none | `lease` + `ttl`, from each renewal |
//! | `C` completed | status, replayable headers and body | `ttl` |
//! | `N` not kept | status and `Location` | `ttl` |
//! | `U` unknown | the same, if anything came back | `lease` + `ttl` |
//! | `F` released | none | a minute, or a shorter `ttl` |
//! | `E` erased | none, and no fingerprint or details but the history | as before it was erased |
//! | `O` a reservation | none | `lease` + `ttl`, from each renewal |
//!
//! **A lease is read from the key's expiry**: it is alive while the key has more than the record's
//! `ttl` left. So only the store's clock counts, a renewal writes the same bytes again, and nobody
//! has to mark the record of an owner that died.
//!
//! A release leaves a marker under the owner's token, so that a claim or renewal that was delayed
//! cannot land after it. A released rerun puts the earlier record back instead, under its own
//! token. `idemctl release` writes its marker under a new token and keeps the key's expiry, to
//! outlast an owner that comes back. A marker's attempt is that of the next run.
//!
//! # The three commands
//!
//! Each is atomic, touches one key, and is safe to repeat.
//!
//! | Command | In Redis | Does |
//! |---|---|---|
//! | Create | `SET key record NX GET PX ms` | Writes if the key is absent; else returns what is there |
//! | Read | `EVALSHA sha 1 key` | Returns the record and its time left |
//! | Swap | `EVALSHA sha 1 key record ms [stamp most_ms]` | Writes if the key is absent, is running under the new record's token, or has that stamp and at most `most_ms` left |
//!
//! The owner check leaves out the version byte, so a claim in one format can be completed in
//! another.
//!
//! `swap.lua` is sent whole after a `NOSCRIPT`. It answers `W` (written, now or before), `R`
//! (refused), `A` (absent), or `F`, the milliseconds left, a space and the record.
//! `Command::decide` has the same rules for the memory store.

mod current;
mod earlier;
mod fields;
mod lines;

use super::{Format, Record, Stamp, State};

impl Record {
    /// Appends it in [`Format::WRITTEN`].
    pub fn encode_payload(&self, mut out: Vec<u8>) -> Option<Vec<u8>> {
        current::encode(self, &mut out)?;
        Some(out)
    }

    pub fn decode_payload(format: Format, stamp: Stamp, bytes: &[u8]) -> Option<Self> {
        let record = match format {
            Format::One | Format::Two => earlier::decode(format, stamp, bytes),
            Format::Three => current::decode(stamp, bytes),
        }?;
        let has_response = record.response.is_some();
        let fits_state = match stamp.state {
            State::Completed | State::NotKept => has_response,
            State::Running | State::Released | State::Erased | State::Reserved => !has_response,
            State::Unknown => true,
        };
        fits_state.then_some(record)
    }
}
