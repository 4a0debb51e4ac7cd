//! Learns how many gradients to expect of each parameter in a pass.
//!
//! Too few, and its bucket travels twice. Too many, and it waits for the end of backward. So the number
//! rises at once, and falls when two steps in a row have shown the same lower one.

use std::collections::BTreeMap;

use super::facts::Facts;

/// The parameters whose expected number of gradients changes, with the new numbers. `fewer` remembers which had
/// fewer than expected in the last step.
pub(super) fn learn(expected: &[u32], fewer: &mut BTreeMap<usize, u32>, facts: &Facts) -> Vec<(usize, u32)> {
    let mut changes = Vec::new();
    for (index, expected) in expected.iter().copied().enumerate() {
        let uses = facts.reused.get(&index).copied().unwrap_or(1);
        if (uses, expected) == (1, 1) || facts.absent.contains(&index) {
            continue;
        }
        let before = fewer.remove(&index);
        if uses > expected || before == Some(uses) {
            changes.push((index, uses));
        } else if uses < expected {
            fewer.insert(index, uses);
        }
    }
    changes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_number_rises_at_once_and_falls_only_to_a_steady_one() {
        let mut expected = [1];
        let mut fewer = BTreeMap::new();
        let mut history = Vec::new();
        for uses in [4, 5, 4, 5, 3, 4, 4, 1, 1] {
            let facts = Facts { reused: [(0, uses)].into(), ..Facts::default() };
            learn(&expected, &mut fewer, &facts).into_iter().for_each(|(index, uses)| expected[index] = uses);
            history.push(expected[0]);
        }
        assert_eq!(history, [4, 5, 5, 5, 5, 5, 4, 4, 1]);
    }
}
