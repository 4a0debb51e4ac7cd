//! A copy to the host that takes its place in the stream at once. Burn's own read would take it when the
//! value is wanted, behind all the work that has been queued by then.

use std::cell::Cell;
use std::sync::mpsc;

use burn::tensor::Tensor;

use super::{CubeTensor, allocate, run_now};
use crate::arguments::Finish;

thread_local! {
    /// A read borrows its client for as long as it lasts, so each device's thread keeps one tensor, with its client,
    /// until the process ends.
    static ANCHOR: Cell<Option<&'static CubeTensor>> = const { Cell::new(None) };
}

pub(crate) fn start(tensor: Tensor<1>) -> Finish {
    let [len] = tensor.dims();
    let (sender, started) = mpsc::channel();
    run_now("burn_ddp_read", vec![tensor.into_dispatch()], Vec::new(), move |mut inputs| {
        let input = inputs.remove(0);
        let anchor = ANCHOR.get().filter(|anchor| anchor.device == input.device);
        let anchor = anchor.unwrap_or_else(|| Box::leak(Box::new(allocate(&input, 1, input.dtype))));
        ANCHOR.set(Some(anchor));
        let _ = sender.send((anchor.client.read_async(vec![input.handle.clone()]), input));
        Vec::new()
    });
    Box::new(move || {
        let (copy, _source) = started.try_recv().map_err(|_| "an earlier kernel of the step failed")?;
        let bytes = cubecl::future::block_on(copy).map_err(|error| error.to_string())?;
        Ok(bytemuck::pod_collect_to_vec(&bytes[0][..len * size_of::<f32>()]))
    })
}
