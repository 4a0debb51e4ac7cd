//! Which keys each query of an attention sees.
//!
//! Every mask here leaves a query one unbroken span of keys. The spans are known on the host, so the kernels can skip
//! what is masked without reading from the device.

use std::ops::Range;
use std::sync::Arc;

/// Which keys each query sees. A query that sees none gives zeros.
///
/// ```
/// use burn_ddp_layers::AttentionMask;
///
/// // Two rows of 8 positions. The first holds documents of 5 and 3 tokens, and the second one of 6.
/// let packed = AttentionMask::causal().with_documents(vec![vec![5, 3], vec![6]]).with_window(4);
/// // The second row ends in two positions of padding.
/// let padded = AttentionMask::bidirectional().with_padding(vec![0..8, 0..6]);
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub struct AttentionMask {
    is_causal: bool,
    window: Option<usize>,
    documents: Option<Arc<[Vec<usize>]>>,
    unpadded: Option<Arc<[Range<usize>]>>,
}

impl AttentionMask {
    /// No query sees a later key.
    pub fn causal() -> Self {
        Self { is_causal: true, window: None, documents: None, unpadded: None }
    }

    /// Each query sees all keys, however many there are.
    pub fn bidirectional() -> Self {
        Self { is_causal: false, ..Self::causal() }
    }

    /// A query sees only keys that are fewer than `window` positions away, as under Mistral's `sliding_window`.
    pub fn with_window(self, window: impl Into<Option<usize>>) -> Self {
        Self { window: window.into(), ..self }
    }

    /// A query sees only its own document. `lengths` has those of each row's documents, in order. Positions after a
    /// row's last document see nothing.
    pub fn with_documents(self, lengths: Vec<Vec<usize>>) -> Self {
        Self { documents: Some(lengths.into()), ..self }
    }

    /// No query sees padding. `unpadded` has the positions of each row's keys that are not padding.
    #[doc(alias("key_padding_mask", "mask_pad"))]
    pub fn with_padding(self, unpadded: Vec<Range<usize>>) -> Self {
        Self { unpadded: Some(unpadded.into()), ..self }
    }

    /// The name of an attention under this mask, for messages and for `paths`.
    pub(crate) fn layer(&self) -> &'static str {
        if self.is_causal { "causal_attention" } else { "attention" }
    }

    /// Whether a query's position matters. The queries are then those of the last keys.
    pub(crate) fn has_positions(&self) -> bool {
        self.is_causal || self.window.is_some() || self.documents.is_some()
    }

    #[track_caller]
    pub(crate) fn spans(&self, batch: usize, queries: usize, keys: usize) -> Spans {
        self.check(batch, keys);
        let first_position = keys.saturating_sub(queries);
        let groups = |row: usize| {
            let unpadded = self.unpadded.as_ref().map_or(0..keys, |unpadded| unpadded[row].clone());
            let Some(documents) = &self.documents else {
                return vec![QueryGroup { queries: 0..queries, keys: unpadded }];
            };
            let queries_of = |positions: &Range<usize>| {
                positions.start.saturating_sub(first_position)..positions.end.saturating_sub(first_position)
            };
            let mut groups = Vec::new();
            let mut end = 0;
            for length in &documents[row] {
                let positions = end..end + length;
                end = positions.end;
                groups
                    .push(QueryGroup { queries: queries_of(&positions), keys: within(positions, &unpadded) });
            }
            groups.push(QueryGroup { queries: queries_of(&(end..keys)), keys: 0..0 });
            groups.retain(|group| !group.queries.is_empty());
            groups
        };
        let before = self.window.map_or(usize::MAX, |window| window - 1).min(queries + keys);
        Spans {
            queries,
            keys,
            first_position,
            before,
            after: if self.is_causal { 0 } else { before },
            rows: (0..batch).map(groups).collect(),
        }
    }

    #[track_caller]
    fn check(&self, batch: usize, keys: usize) {
        let layer = self.layer();
        assert!(self.window != Some(0), "{layer}: the mask's window is 0, but must be at least 1");
        let rows = [self.documents.as_deref().map(<[_]>::len), self.unpadded.as_deref().map(<[_]>::len)];
        for rows in rows.into_iter().flatten() {
            assert!(rows == batch, "{layer}: the mask has {rows} rows, but the batch has {batch}");
        }
        for lengths in self.documents.as_deref().unwrap_or_default() {
            let total = lengths.iter().copied().fold(0, usize::saturating_add);
            assert!(
                total <= keys,
                "{layer}: a row's documents have {total} positions, but there are {keys} keys"
            );
        }
        for range in self.unpadded.as_deref().unwrap_or_default() {
            let fits = range.start <= range.end && range.end <= keys;
            assert!(fits, "{layer}: a row's unpadded positions are {range:?}, but there are {keys} keys");
        }
    }
}

/// A mask, for one shape.
#[derive(Debug, Clone)]
pub(crate) struct Spans {
    pub(crate) queries: usize,
    pub(crate) keys: usize,
    /// The position of the first query.
    pub(crate) first_position: usize,
    /// How many positions before and after its own a query may see.
    pub(crate) before: usize,
    pub(crate) after: usize,
    /// Each row's queries, in order.
    pub(crate) rows: Arc<[Vec<QueryGroup>]>,
}

/// Queries that are confined to the same keys, such as those of one document. No two groups share a key.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct QueryGroup {
    pub(crate) queries: Range<usize>,
    pub(crate) keys: Range<usize>,
}

impl Spans {
    /// The keys that any of `queries` sees. They must be some of `group`'s.
    pub(crate) fn seen(&self, group: &QueryGroup, queries: Range<usize>) -> Range<usize> {
        let start = (self.first_position + queries.start).saturating_sub(self.before);
        within(start..self.first_position + queries.end + self.after, &group.keys)
    }

    /// Whether there is neither padding nor a boundary between documents.
    pub(crate) fn is_whole(&self) -> bool {
        self.rows
            .iter()
            .all(|groups| *groups == [QueryGroup { queries: 0..self.queries, keys: 0..self.keys }])
    }

    /// Whether only later keys are hidden.
    pub(crate) fn is_plain_causal(&self) -> bool {
        self.is_whole() && self.after == 0 && self.before >= self.keys && self.queries <= self.keys
    }

    /// The keys of each query, row after row.
    pub(crate) fn each(&self) -> impl Iterator<Item = Range<usize>> {
        let groups = self.rows.iter().flatten();
        groups.flat_map(|group| group.queries.clone().map(|query| self.seen(group, query..query + 1)))
    }
}

/// What the two have in common. If that is nothing, it still lies within `bounds`.
pub(crate) fn within(range: Range<usize>, bounds: &Range<usize>) -> Range<usize> {
    range.start.clamp(bounds.start, bounds.end)..range.end.clamp(bounds.start, bounds.end)
}
