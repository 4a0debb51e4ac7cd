//! The tree that values are merged on, and the merges that are under way on one rank.
//!
//! Values do not go through the hub, where a large one could delay a heartbeat. Nor do they go over the transport,
//! where a step's header would wait for the device.

use std::collections::HashMap;

use super::log::Mark;
use super::message::GroupId;

/// Combines the values of runs of ranks, given in rank order.
pub type MergeFn = fn(Vec<Vec<u8>>) -> Result<Vec<u8>, String>;

/// What becomes of the ranks' values.
#[derive(Debug, Clone, Copy)]
pub struct Merger {
    /// It must be associative.
    pub merge: MergeFn,
    /// Whether the other ranks get no bytes, and learn only that all have made the call.
    pub only_for_first: bool,
}

impl Merger {
    /// Every rank gets all the bytes, in rank order.
    pub const CONCAT: Self = Self { merge: |parts| Ok(parts.concat()), only_for_first: false };
}

/// A rank's neighbours.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Place {
    pub(super) parent: Option<usize>,
    pub(super) children: Vec<usize>,
}

impl Place {
    /// A rank is followed by its first subtree, and that by its second, so merging keeps the ranks' order.
    pub(super) fn of(position: usize, members: &[usize]) -> Self {
        let mut parent = None;
        let mut node = 0;
        let mut end = members.len();
        loop {
            let second = node + 1 + (end - node) / 2;
            if node == position {
                let children = [node + 1, second].into_iter().filter(|child| *child < end);
                return Self { parent, children: children.map(|child| members[child]).collect() };
            }
            parent = Some(members[node]);
            (node, end) = if position < second { (node + 1, second) } else { (second, end) };
        }
    }
}

/// A group, and the number of a call in it.
pub(super) type CallId = (GroupId, u64);

/// The merged values of the subtree of `rank`.
pub(super) struct Part {
    pub(super) rank: usize,
    pub(super) mark: Mark,
    pub(super) value: Vec<u8>,
}

/// This rank's contribution to a call.
pub(super) struct Own {
    pub(super) part: Part,
    pub(super) merger: Merger,
    pub(super) place: Place,
}

/// A call for which this rank and its children have all given their values.
pub(super) struct Complete {
    pub(super) own: Own,
    /// In rank order.
    pub(super) children: Vec<Part>,
}

/// The calls whose values are still being gathered. Children may have given theirs before this rank has made the
/// call.
#[derive(Default)]
pub(super) struct Merges(HashMap<CallId, (Option<Own>, Vec<Part>)>);

impl Merges {
    pub(super) fn add_own(&mut self, call: CallId, own: Own) -> Option<Complete> {
        self.0.entry(call).or_default().0 = Some(own);
        self.take_if_complete(call)
    }

    pub(super) fn add_child(&mut self, call: CallId, part: Part) -> Option<Complete> {
        self.0.entry(call).or_default().1.push(part);
        self.take_if_complete(call)
    }

    fn take_if_complete(&mut self, call: CallId) -> Option<Complete> {
        let (own, children) = self.0.get_mut(&call)?;
        let own = own.take_if(|own| own.place.children.len() == children.len())?;
        let (_, mut children) = self.0.remove(&call)?;
        children.sort_by_key(|part| part.rank);
        Some(Complete { own, children })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ranks of a subtree in the order that they merge, and its depth.
    fn walk(position: usize, members: &[usize]) -> (Vec<usize>, u32) {
        let mut order = vec![members[position]];
        let mut depth = 1;
        for child in Place::of(position, members).children {
            let child = members.binary_search(&child).unwrap();
            assert_eq!(Place::of(child, members).parent, Some(members[position]));
            let (theirs, below) = walk(child, members);
            order.extend(theirs);
            depth = depth.max(below + 1);
        }
        (order, depth)
    }

    #[test]
    fn a_tree_of_any_size_is_shallow_and_merges_in_rank_order() {
        for size in (1..70).chain([1024usize]) {
            let members: Vec<_> = (0..size).map(|position| 3 * position + 1).collect();
            assert_eq!(walk(0, &members), (members, size.ilog2() + 1));
        }
    }
}
