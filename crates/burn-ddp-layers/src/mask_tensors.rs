//! Burn's `mask_pad` and `mask_attn` tensors, and the [`AttentionMask`] that says the same, if one does.

use std::cell::Cell;
use std::ops::Range;

use burn::nn::attention::{MhaInput, MultiHeadAttention};
use burn::tensor::{Bool, Tensor};

use crate::AttentionMask;
use crate::attention::hidden_keys;

/// Burn gives a hidden key this score by default. From here down, its weight is zero.
const HIDDEN_SCORE: f64 = -1e4;

thread_local!(static READS: Cell<u64> = const { Cell::new(0) });

/// How often this thread has read a mask on the host. A pass that does so cannot be captured as a graph.
pub fn masks_read() -> u64 {
    READS.get()
}

/// Each is true where a key is hidden.
#[derive(Debug, Clone, Default)]
pub(crate) struct MaskTensors {
    pub(crate) pad: Option<Tensor<2, Bool>>,
    pub(crate) attn: Option<Tensor<3, Bool>>,
}

/// The keys that an attention's queries do not see.
pub(crate) enum Hidden {
    Spans(AttentionMask),
    Tensors(Box<MaskTensors>, Option<AttentionMask>),
}

impl MaskTensors {
    /// Reads the masks once, for all layers.
    pub(crate) fn read(self, queries: &Tensor<3>, keys: &Tensor<3>) -> Hidden {
        let [batch, queries, _] = queries.dims();
        let spans = self.as_spans(batch, queries, keys.dims()[1]);
        Hidden::Tensors(Box::new(self), spans)
    }

    /// `None` unless padding lies at a row's ends, and `attn` hides nothing or exactly the later keys.
    fn as_spans(&self, batch: usize, queries: usize, keys: usize) -> Option<AttentionMask> {
        let mut is_causal = false;
        if let Some(attn) = &self.attn {
            let hidden = values(attn, batch, &[queries, keys])?;
            is_causal = hidden.contains(&true);
            let hides_the_later = |(query, row): (usize, &[bool])| seen(row) == Some(0..query % queries + 1);
            if is_causal && !(queries == keys && hidden.chunks(keys).enumerate().all(hides_the_later)) {
                return None;
            }
        }
        let mask = if is_causal { AttentionMask::causal() } else { AttentionMask::bidirectional() };
        let Some(pad) = &self.pad else { return Some(mask) };
        let hidden = values(pad, batch, &[keys])?;
        // A query that sees no key gives zeros in our kernels, and the mean of all values in Burn.
        let unpadded = |row| seen(row).filter(|seen| !is_causal || seen.start == 0);
        Some(mask.with_padding(hidden.chunks(keys).cycle().take(batch).map(unpadded).collect::<Option<_>>()?))
    }

    pub(crate) fn for_burn(&self, [query, key, value]: [Tensor<3>; 3]) -> MhaInput {
        let input = self.pad.iter().cloned().fold(MhaInput::new(query, key, value), MhaInput::mask_pad);
        self.attn.iter().cloned().fold(input, MhaInput::mask_attn)
    }
}

/// `None` unless `mask` has one row or `batch`, each of this `shape`.
fn values<const D: usize>(mask: &Tensor<D, Bool>, batch: usize, shape: &[usize]) -> Option<Vec<bool>> {
    let dims = mask.dims();
    ([1, batch].contains(&dims[0]) && dims[1..] == *shape && !dims.contains(&0)).then(|| {
        READS.set(READS.get() + 1);
        mask.to_data().iter().collect()
    })
}

/// The keys that are not hidden, if there are some and they lie together.
fn seen(hidden: &[bool]) -> Option<Range<usize>> {
    let start = hidden.iter().position(|is_hidden| !is_hidden)?;
    let end = hidden.iter().rposition(|is_hidden| !is_hidden)? + 1;
    (!hidden[start..end].contains(&true)).then_some(start..end)
}

impl Hidden {
    /// The mask under which the kernels give what `module` would.
    pub(crate) fn spans_for(&self, module: &MultiHeadAttention) -> Option<&AttentionMask> {
        match self {
            _ if module.quiet_softmax => None,
            Self::Spans(spans) => Some(spans),
            Self::Tensors(_, spans) => spans.as_ref().filter(|_| module.min_float <= HIDDEN_SCORE),
        }
    }

    pub(crate) fn layer(&self) -> &'static str {
        if let Self::Spans(spans) = self { spans.layer() } else { "attention" }
    }

    #[track_caller]
    pub(crate) fn for_burn(&self, inputs: [Tensor<3>; 3]) -> MhaInput {
        match self {
            Self::Tensors(tensors, _) => tensors.for_burn(inputs),
            Self::Spans(mask) => {
                let [batch, queries, _] = inputs[0].dims();
                let attn = hidden_keys(&mask.spans(batch, queries, inputs[1].dims()[1]), &inputs[0].device());
                MaskTensors { pad: None, attn: Some(attn) }.for_burn(inputs)
            }
        }
    }
}
