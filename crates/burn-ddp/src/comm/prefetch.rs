//! Which weights to gather ahead.

use std::collections::HashSet;

/// The weights that a pass used last time, in order, as a forecast for this time.
#[derive(Default)]
pub(super) struct PrefetchOrder {
    forecast: Vec<usize>,
    cursor: usize,
    /// From the cursor to here, all have been asked for.
    frontier: usize,
    /// Those that the forecast has more than once.
    reused: HashSet<usize>,
    seen: Vec<usize>,
}

impl PrefetchOrder {
    pub(super) fn note(&mut self, index: usize) {
        self.seen.push(index);
    }

    /// What is forecast to follow `index`, from the first that has not been asked for.
    pub(super) fn advance(&mut self, index: usize, is_asked_for: impl Fn(&usize) -> bool) -> &[usize] {
        let mut ahead = (self.cursor..self.forecast.len()).chain(0..self.cursor);
        let Some(at) = ahead.find(|at| self.forecast[*at] == index) else { return &[] };
        // A weight's next use needs a gather of its own, and so does all that follows a step back.
        let starts_anew = at < self.cursor || self.reused.contains(&index);
        self.cursor = at + 1;
        self.frontier = if starts_anew { self.cursor } else { self.frontier.max(self.cursor) };
        self.frontier += self.forecast[self.frontier..]
            .iter()
            .take_while(|next| **next != index && is_asked_for(next))
            .count();
        &self.forecast[self.frontier..]
    }

    /// What was asked for is gone.
    pub(super) fn forget(&mut self) {
        self.frontier = 0;
    }

    pub(super) fn end(&mut self) {
        self.cursor = 0;
        self.frontier = 0;
        if !self.seen.is_empty() {
            self.forecast = std::mem::take(&mut self.seen);
            let mut listed = HashSet::new();
            self.reused = self.forecast.iter().copied().filter(|index| !listed.insert(*index)).collect();
        }
    }
}
