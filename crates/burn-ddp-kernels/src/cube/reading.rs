//! A copy to the host that takes its place in the stream at once. Burn's own read would take it when the
//! value is wanted, behind all the work that has been queued by then.

use std::cell::Cell;
use std::sync::mpsc;

use burn::backend::DispatchTensor;

use super::{CubeTensor, allocate, run_now};
use crate::arguments::Finish;

thread_local! {
    /// A read borrows its client for as long as it lasts, so each device's thread keeps one tensor, with its client,
    /// until the process ends.
    static ANCHOR: Cell<Option<&'static CubeTensor>> = const { Cell::new(None) };
}

/// `None` if an operation that the tensor depends on has failed.
pub(crate) fn start(tensor: DispatchTensor) -> Option<Finish> {
    let (sender, started) = mpsc::channel();
    run_now("burn_ddp_read", vec![tensor], Vec::new(), move |mut inputs| {
        let input = inputs.remove(0);
        let anchor = ANCHOR.get().filter(|anchor| anchor.device == input.device);
        let anchor = anchor.unwrap_or_else(|| Box::leak(Box::new(allocate(&input, 1, input.dtype))));
        ANCHOR.set(Some(anchor));
        let _ = sender.send((anchor.client.read_async(vec![input.handle.clone()]), input));
        Vec::new()
    });
    let (copy, source) = started.try_recv().ok()?;
    Some(Box::new(move |place| {
        let bytes = cubecl::future::block_on(copy).map_err(|error| error.to_string())?;
        drop(source);
        place.copy_from_slice(&bytes[0][..place.len()]);
        Ok(())
    }))
}
