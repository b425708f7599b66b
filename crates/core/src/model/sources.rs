//! A setting that lists where values come from: `caller`, `key` or `label`.

/// One way to give an entry its value. It needs all of its sources.
pub type Alternative<S> = Vec<S>;

/// Each entry takes the first of its alternatives that has a value. A plain source is an entry with
/// one alternative.
#[derive(Clone, Debug, PartialEq)]
pub struct Sources<S> {
    entries: Vec<Vec<Alternative<S>>>,
}

/// What one request gives for a list of sources.
pub struct Chosen<'a, S, V> {
    /// Sorted by source, so that neither the order of the list nor a `first` changes a record's id.
    pub values: Vec<(&'a S, V)>,
    /// Every entry has a value.
    pub is_whole: bool,
    /// No source has a value, not even in an alternative that was passed over.
    pub is_blank: bool,
}

impl<S: Ord> Sources<S> {
    pub fn new(mut entries: Vec<Vec<Alternative<S>>>) -> Self {
        super::sort(&mut entries);
        entries.dedup();
        Self { entries }
    }

    /// A list with no `first`.
    pub fn all_of(sources: impl IntoIterator<Item = S>) -> Self {
        let entries = sources.into_iter().map(|source| vec![vec![source]]);
        Self::new(entries.collect())
    }

    /// The source, if there is exactly one.
    pub fn only(&self) -> Option<&S> {
        let mut sources = self.iter();
        sources.next().filter(|_| sources.next().is_none())
    }

    /// Whether two requests can have every entry, and still be known by different sources.
    pub fn has_alternatives(&self) -> bool {
        self.entries.iter().any(|entry| entry.len() > 1)
    }

    /// Reads each entry's value. An error ends the choice, because the unreadable value exists, and
    /// a later alternative must not stand in for it.
    pub fn choose<V, E>(
        &self,
        mut read: impl FnMut(&S) -> Result<Option<V>, E>,
    ) -> Result<Chosen<'_, S, V>, E> {
        let (mut values, mut is_whole, mut is_blank) = (Vec::new(), true, true);
        'entries: for entry in &self.entries {
            for alternative in entry {
                let start = values.len();
                for source in alternative {
                    values.extend(read(source)?.map(|value| (source, value)));
                }
                is_blank &= values.len() == start;
                if values.len() - start == alternative.len() {
                    continue 'entries;
                }
                values.truncate(start);
            }
            is_whole = false;
        }
        super::sort_by(&mut values, |one, other| one.0.cmp(other.0));
        values.dedup_by_key(|(source, _)| *source);
        Ok(Chosen {
            values,
            is_whole,
            is_blank,
        })
    }
}

impl<S> Sources<S> {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Every source, whichever alternative it is in.
    pub fn iter(&self) -> <&Self as IntoIterator>::IntoIter {
        self.into_iter()
    }
}

impl<'a, S> IntoIterator for &'a Sources<S> {
    type Item = &'a S;
    type IntoIter = std::iter::Flatten<std::iter::Flatten<std::slice::Iter<'a, Vec<Vec<S>>>>>;

    fn into_iter(self) -> Self::IntoIter {
        self.entries.iter().flatten().flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The chosen letters, and whether every entry has one. `!` cannot be read.
    fn choose(entries: &[&[&str]], present: &str) -> Result<(String, bool), ()> {
        let entry = |entry: &&[&str]| entry.iter().map(|text| text.chars().collect()).collect();
        let sources = Sources::new(entries.iter().map(entry).collect());
        let chosen = sources.choose(|source| match source {
            '!' => Err(()),
            _ => Ok(present.contains(*source).then_some(())),
        })?;
        let letters = chosen.values.iter().map(|(source, _)| **source);
        Ok((letters.collect(), chosen.is_whole))
    }

    #[test]
    fn an_entry_takes_its_first_alternative_that_is_whole() {
        let entries: &[&[&str]] = &[&["z"], &["ba", "c"]];
        assert_eq!(choose(entries, "abcz"), Ok(("abz".into(), true)));
        assert_eq!(choose(entries, "bcz"), Ok(("cz".into(), true)));
        assert_eq!(choose(entries, "bz"), Ok(("z".into(), false)));
    }

    #[test]
    fn a_source_in_two_entries_counts_once() {
        assert_eq!(choose(&[&["a"], &["ab"]], "ab"), Ok(("ab".into(), true)));
    }

    #[test]
    fn a_source_that_cannot_be_read_is_not_passed_over() {
        assert_eq!(choose(&[&["!", "a"]], "a"), Err(()));
        assert_eq!(choose(&[&["a", "!"]], "a"), Ok(("a".into(), true)));
    }
}
