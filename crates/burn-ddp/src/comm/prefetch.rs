//! Which weights to gather ahead.

/// The weights that a pass used last time, in order, as a forecast for this time.
#[derive(Default)]
pub(super) struct PrefetchOrder {
    forecast: Vec<usize>,
    cursor: usize,
    seen: Vec<usize>,
}

impl PrefetchOrder {
    pub(super) fn note(&mut self, index: usize) {
        self.seen.push(index);
    }

    /// What is forecast to follow `index`.
    pub(super) fn advance(&mut self, index: usize) -> &[usize] {
        let mut ahead = (self.cursor..self.forecast.len()).chain(0..self.cursor);
        let Some(at) = ahead.find(|at| self.forecast[*at] == index) else { return &[] };
        self.cursor = at + 1;
        &self.forecast[self.cursor..]
    }

    pub(super) fn end(&mut self) {
        self.cursor = 0;
        if !self.seen.is_empty() {
            self.forecast = std::mem::take(&mut self.seen);
        }
    }
}
