//! Fills buckets as gradients arrive, and sends each when it is full.
//!
//! A bucket always holds a weighted *mean*, never a sum, so half precision cannot overflow and no
//! pass over the result is needed to divide it.

use std::collections::VecDeque;
use std::sync::Arc;

use burn::tensor::{DType, Tensor};
use burn_ddp_allreduce::internal::Posted;
use burn_ddp_allreduce::{Group, GroupError, Pending, Reduce};
use burn_ddp_support::AnyTensor;
use burn_ddp_support::pack::{Pack, Piece, SquaredNorm};

use super::Plan;
use super::messages::{Header, Summary};
use crate::DdpConfig;
use crate::graph::tap::Sink;
use crate::layout::Layout;
use crate::model::Role;
use crate::shard::Gatherer;

type Result<T> = std::result::Result<T, GroupError>;

/// A weighted sum of gradients, divided by `over`. At 0 it is only memory to reuse.
struct Mean {
    flat: Tensor<1>,
    over: f64,
}

/// One backward pass.
#[derive(Default)]
struct Pass {
    weight: f64,
    sends: bool,
    posted: Option<Posted<Header>>,
    headers: Vec<Header>,
    uses: Vec<u32>,
    /// For each bucket, how many of its parameters still expect a gradient.
    incomplete: Vec<usize>,
    /// The buckets before this one are packed.
    next: usize,
    arrivals: Vec<usize>,
    overlapped: usize,
    /// Backward cannot be told to stop, so an error waits here until it ends.
    error: Option<GroupError>,
}

/// What one step has gathered so far.
#[derive(Default)]
pub(super) struct Tally {
    /// The weight in the local means.
    pub(super) held: f64,
    /// The weight, over all ranks, of the rounds so far.
    pub(super) sent: f64,
    pub(super) norms: Vec<SquaredNorm>,
    pub(super) overlapped: usize,
    pub(super) summary: Summary,
    present: Vec<usize>,
}

pub(super) struct Buckets {
    group: Group,
    layout: Arc<Layout>,
    gatherer: Option<Gatherer>,
    overlap: bool,
    bf16_wire: bool,
    pub(super) plan: Plan,
    pub(super) tally: Tally,
    pass: Pass,
    /// Gradients that are not packed yet.
    waiting: Vec<Option<AnyTensor>>,
    /// This rank's micro-batches, over all segments.
    local: Vec<Option<Mean>>,
    in_flight: VecDeque<(usize, Pending<Tensor<1>>)>,
    /// All ranks' micro-batches, over this rank's segment.
    reduced: Vec<Option<Mean>>,
}

impl Sink for Buckets {
    fn arrive(&mut self, index: usize, gradient: AnyTensor) {
        let (Some(bucket), None) = (self.plan.bucket_of[index], &self.pass.error) else { return };
        let slot = &mut self.waiting[index];
        *slot = Some(match slot.take() {
            Some(earlier) => earlier.plus(gradient),
            None => gradient,
        });
        let pass = &mut self.pass;
        pass.overlapped = pass.next;
        pass.arrivals.push(index);
        pass.uses[index] += 1;
        pass.incomplete[bucket] -= usize::from(pass.uses[index] == self.plan.uses[index]);
        // Ranks can fill buckets in different orders, but collectives match by position, so a full
        // bucket waits for the ones before it.
        while self.overlap
            && self.pass.error.is_none()
            && self.pass.incomplete.get(self.pass.next) == Some(&0)
        {
            self.pass.error = self.pack_next().err();
        }
    }
}

impl Buckets {
    pub(super) fn new(
        config: &DdpConfig,
        group: &Group,
        layout: Arc<Layout>,
        gatherer: Option<Gatherer>,
        plan: Plan,
    ) -> Self {
        let mut buckets = Self {
            group: group.clone(),
            waiting: vec![None; layout.catalog.len()],
            layout,
            gatherer,
            overlap: config.overlap,
            bf16_wire: config.bf16_wire,
            plan: plan.clone(),
            tally: Tally::default(),
            pass: Pass::default(),
            local: Vec::new(),
            in_flight: VecDeque::new(),
            reduced: Vec::new(),
        };
        buckets.adopt(plan);
        buckets
    }

    /// Only between steps.
    pub(super) fn adopt(&mut self, plan: Plan) {
        [self.local, self.reduced] = [(); 2].map(|()| plan.buckets.iter().map(|_| None).collect());
        self.plan = plan;
    }

    /// Under parameter sharding, serves other ranks' gathers until all are at the next collective.
    pub(super) fn settle(&self) -> Result<()> {
        self.gatherer.as_ref().map_or(Ok(()), Gatherer::settle)
    }

    /// With a header the pass is a round. Without, it adds to the local means.
    pub(super) fn begin(&mut self, weight: f64, header: Option<Header>) -> Result<()> {
        let post = |header| self.settle().and_then(|()| self.group.post("step", &header));
        self.pass = Pass {
            weight,
            sends: header.is_some(),
            posted: header.map(post).transpose()?,
            uses: vec![0; self.waiting.len()],
            incomplete: self.plan.buckets.iter().map(|bucket| bucket.params.len()).collect(),
            ..Pass::default()
        };
        self.tally.held += weight;
        Ok(())
    }

    pub(super) fn headers(&mut self) -> Result<&[Header]> {
        if let Some(posted) = self.pass.posted.take() {
            self.pass.headers = posted.wait(&self.group)?;
            self.tally.sent += self.pass.headers.iter().map(|header| header.weight).sum::<f64>();
        }
        Ok(&self.pass.headers)
    }

    /// Packs what is left, and returns the buckets that got a gradient after they were sent.
    pub(super) fn end(&mut self) -> Result<Vec<usize>> {
        self.pass.error.take().map_or(Ok(()), Err)?;
        let idle = self.pass.sends && self.headers()?.iter().all(|header| header.weight == 0.0);
        while !idle && self.pass.next < self.plan.buckets.len() {
            self.pack_next()?;
        }
        self.note_arrivals();
        let late: Vec<_> = (0..self.plan.buckets.len()).filter(|bucket| self.has_waiting(*bucket)).collect();
        if !self.pass.sends {
            late.iter().for_each(|bucket| self.hold(*bucket));
            return Ok(Vec::new());
        }
        self.tally.held = 0.0;
        self.tally.overlapped += self.pass.overlapped;
        Ok(late)
    }

    fn note_arrivals(&mut self) {
        let (pass, tally) = (&mut self.pass, &mut self.tally);
        for index in std::mem::take(&mut pass.arrivals) {
            if pass.uses[index] > self.plan.uses[index] {
                tally.summary.overused.push((index, pass.uses[index]));
            }
            pass.uses[index] -= 1;
            if pass.uses[index] == 0 {
                tally.present.push(index);
            }
        }
    }

    /// The step's summary, but for its norms.
    pub(super) fn summary(&mut self) -> Summary {
        let mut present = vec![false; self.waiting.len()];
        self.tally.present.retain(|index| !std::mem::replace(&mut present[*index], true));
        Summary {
            absent: self.layout.catalog.with_role(Role::Trainable).filter(|index| !present[*index]).collect(),
            order: if self.plan.order.is_none() { self.tally.present.clone() } else { Vec::new() },
            ..self.tally.summary.clone()
        }
    }

    /// The squared norms of the gradients that these buckets have not packed yet.
    pub(super) fn waiting_norms(&self, buckets: &[usize]) -> Vec<SquaredNorm> {
        let params = buckets.iter().flat_map(|bucket| self.plan.buckets[*bucket].params.iter());
        params.flat_map(|index| self.waiting[*index].clone()).map(SquaredNorm::of).collect()
    }

    fn has_waiting(&self, bucket: usize) -> bool {
        self.plan.buckets[bucket].params.iter().any(|index| self.waiting[*index].is_some())
    }

    fn pack_next(&mut self) -> Result<()> {
        let bucket = self.pass.next;
        self.pass.next += 1;
        if self.pass.sends {
            return self.send(bucket);
        }
        if self.has_waiting(bucket) {
            self.hold(bucket);
        }
        Ok(())
    }

    fn hold(&mut self, bucket: usize) {
        let (over, dtype) = (self.tally.held, self.plan.buckets[bucket].dtype);
        self.local[bucket] = Some(Mean { flat: self.pack(bucket, over, dtype), over });
    }

    /// Sends the bucket's local mean and waiting gradients. A second call sends a remainder.
    pub(super) fn send(&mut self, bucket: usize) -> Result<()> {
        self.headers()?;
        self.settle()?;
        // A sharded bucket shrinks to this rank's segment when it lands, so only one stays in flight.
        if self.layout.is_divided() {
            self.land()?;
        }
        let pending = self.group.clone().traced("send bucket", || self.start(bucket));
        self.in_flight.push_back((bucket, pending));
        Ok(())
    }

    fn start(&mut self, bucket: usize) -> Pending<Tensor<1>> {
        let dtype = self.plan.buckets[bucket].dtype;
        let wire = if self.bf16_wire && dtype == DType::F32 { DType::BF16 } else { dtype };
        let packed_as = self.local[bucket].as_ref().map_or(wire, |mean| mean.flat.dtype());
        let flat = AnyTensor::from(self.pack(bucket, self.tally.sent, packed_as)).cast(wire).flat();
        match self.layout.is_divided() {
            true => self.group.reduce_parts(flat, self.layout.cuts(&self.plan.buckets[bucket].params)),
            false => self.group.all_reduce(flat, Reduce::Sum),
        }
    }

    fn pack(&mut self, bucket: usize, over: f64, dtype: DType) -> Tensor<1> {
        let pack =
            self.layout.pack_whole(&self.plan.buckets[bucket].params, |index| self.waiting[index].take());
        let (flat, norm) = mix(self.local[bucket].take(), pack, self.pass.weight, over, dtype, &self.layout);
        self.tally.norms.push(norm);
        flat
    }

    /// Waits for everything in flight.
    pub(super) fn land(&mut self) -> Result<()> {
        while let Some((bucket, pending)) = self.in_flight.pop_front() {
            let (mut flat, over) = (pending.wait()?, self.tally.sent);
            let super::Bucket { params, dtype } = &self.plan.buckets[bucket];
            let earlier = self.reduced[bucket].take();
            if self.layout.is_divided() || earlier.is_some() || flat.dtype() != *dtype {
                let own = self.layout.own_segment(params);
                let pieces = vec![Piece { from: Some((0, own.start)), len: own.len() }];
                let pack = Pack { sources: vec![flat.into()], pieces, keep: 0.0, scale: 1.0 };
                flat = mix(earlier, pack, over, over, *dtype, &self.layout).0;
            }
            self.reduced[bucket] = Some(Mean { flat, over });
        }
        Ok(())
    }

    /// Ends the step, and gives this rank's segment of each bucket, unless no rank had a loss.
    pub(super) fn finish(&mut self) -> (Tally, Vec<Tensor<1>>) {
        let flats: Vec<_> = self.reduced.iter_mut().flat_map(Option::take).map(|mean| mean.flat).collect();
        if !self.layout.is_divided() && !self.bf16_wire {
            // Kernels write in place only to a buffer that nothing else refers to by then.
            for (local, flat) in self.local.iter_mut().zip(&flats) {
                *local = Some(Mean { flat: flat.clone(), over: 0.0 });
            }
        }
        (std::mem::take(&mut self.tally), flats)
    }
}

/// Adds `weight` times the pack's sources to `mean`, and divides by `over` instead.
fn mix(
    mean: Option<Mean>,
    pack: Pack,
    weight: f64,
    over: f64,
    dtype: DType,
    layout: &Layout,
) -> (Tensor<1>, SquaredNorm) {
    let keep = mean.as_ref().map_or(0.0, |mean| mean.over / over);
    Pack { keep, scale: weight / over, ..pack }.run(mean.map(|mean| mean.flat), dtype, &layout.catalog.device)
}
