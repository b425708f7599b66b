//! One stable sort for every type. The standard one adds 9 KB to the Wasm module for each.

use std::cmp::Ordering;

pub fn sort<T: Ord>(items: &mut Vec<T>) {
    sort_by(items, T::cmp);
}

pub fn sort_by<T>(items: &mut Vec<T>, compare: impl Fn(&T, &T) -> Ordering) {
    if items.is_sorted_by(|one, next| compare(one, next).is_le()) {
        return;
    }
    let compare_at = |one: usize, other: usize| match items.get(one).zip(items.get(other)) {
        Some((one, other)) => compare(one, other),
        None => Ordering::Equal,
    };
    let order = sorted_places(items.len(), &compare_at);
    let mut unsorted: Vec<_> = items.drain(..).map(Some).collect();
    items.extend(
        order
            .into_iter()
            .filter_map(|place| unsorted.get_mut(place)?.take()),
    );
}

#[inline(never)]
fn sorted_places(count: usize, compare: &dyn Fn(usize, usize) -> Ordering) -> Vec<usize> {
    let mut places: Vec<_> = (0..count).collect();
    places.sort_by(|one, other| compare(*one, *other));
    places
}

#[cfg(test)]
mod tests {
    #[test]
    fn equal_items_keep_their_order() {
        let mut items = vec!["b1", "a2", "c3", "a1", "b0"];
        super::sort_by(&mut items, |one, other| one[..1].cmp(&other[..1]));
        assert_eq!(items, ["a2", "a1", "b1", "b0", "c3"]);
    }
}
