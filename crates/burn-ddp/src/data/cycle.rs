//! The batches of epoch after epoch.

/// Once it has given a batch, its size says that there are more. That is how a run tells it from one epoch's batches.
pub(crate) struct Cycle<I> {
    batches: I,
    has_batches: bool,
}

impl<I> Cycle<I> {
    pub(crate) fn new(batches: I) -> Self {
        Self { batches, has_batches: false }
    }
}

impl<I: Iterator> Iterator for Cycle<I> {
    type Item = I::Item;

    fn next(&mut self) -> Option<I::Item> {
        let next = self.batches.next();
        self.has_batches = next.is_some();
        next
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.has_batches.into(), None)
    }
}
