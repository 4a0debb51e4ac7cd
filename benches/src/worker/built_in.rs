//! Burn's own data parallelism, driven as its `Learner` strategy drives it: a thread for each GPU.

use std::sync::Barrier;
use std::time::Instant;

use anyhow::{Result, anyhow};
use burn::module::{ModuleMapper, Param};
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::distributed::{DistributedConfig, DistributedContext, ReduceOperation};

use super::models::{Input, Net};
use super::{WARM_UP, burn_sgd, plain_step};
use crate::request::Work;

struct Distribute;

impl ModuleMapper for Distribute {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let id = param.id;
        param.map(|tensor| if tensor.is_require_grad() { tensor.set_distributed(id) } else { tensor })
    }
}

pub(super) fn seconds_each(work: Work, gpus: usize, count: usize) -> Result<f64> {
    let devices: Vec<_> = (0..gpus).map(|gpu| Device::cuda(gpu).autodiff()).collect();
    let _context =
        DistributedContext::init(devices.clone(), DistributedConfig { all_reduce_op: ReduceOperation::Mean });
    let first = Net::new(work, &devices[0]);
    let start_line = Barrier::new(gpus);
    let train = |net: Net, device: &Device| {
        let input = Input::new(work, device, DType::F32);
        let mut optimizer = burn_sgd();
        let mut steps = |net, count| (0..count).fold(net, |net, _| plain_step(net, &input, &mut optimizer));
        let net = steps(net.fork(device).map(&mut Distribute), WARM_UP + 1);
        device.sync()?;
        start_line.wait();
        let start = Instant::now();
        let _trained = steps(net, count);
        device.sync()?;
        anyhow::Ok(start.elapsed().as_secs_f64() / count as f64)
    };
    std::thread::scope(|scope| {
        // Going through `valid` gives each thread running statistics of its own.
        let copies = devices.iter().map(|device| (first.valid().train(), device));
        let threads: Vec<_> = copies.map(|(net, device)| scope.spawn(|| train(net, device))).collect();
        threads.into_iter().try_fold(0.0, |slowest: f64, thread| {
            Ok(slowest.max(thread.join().map_err(|_| anyhow!("a thread panicked"))??))
        })
    })
}
