//! Text that a record keeps for operators, such as a path or a label.

use super::digest::FieldHasher;

const MAX_LEN: usize = 256;

/// Bytes of bounded length, empty if there are none. They come from users: escape them for output.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Text(Vec<u8>);

impl Text {
    /// A long text is cut, and ends in a digest of the whole, so that no two become equal.
    pub fn new(bytes: &[u8]) -> Self {
        if bytes.len() <= MAX_LEN {
            return Self(bytes.into());
        }
        let mut hasher = FieldHasher::new("text");
        hasher.field(bytes);
        let end = format!("~{}", hex::encode(hasher.finish_short()));
        let start = bytes.iter().take(MAX_LEN - end.len());
        Self(start.chain(end.as_bytes()).copied().collect())
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_texts_are_bounded_and_stay_apart() {
        let [first, second] = [b"1", b"2"].map(|end| Text::new(&[&[b'a'; 300][..], end].concat()));
        assert_eq!(first.as_bytes().len(), MAX_LEN);
        assert_ne!(first, second);
    }
}
