//! Direct preference optimisation (Rafailov et al., 2023): dpo MODEL PAIRS OUT RANKS

use burn::data::dataset::InMemDataset;
use burn::tensor::activation::log_sigmoid;
use burn_ddp::{
    DdpConfig, FusedAdamWConfig, GroupConfig, PackBatcher, ShardedLoaderConfig, Sharding, StepReport,
};
use burn_ddp_llm::{PretrainedConfig, PublishConfig};

const BETA: f64 = 0.1;
const LEARNING_RATE: f64 = 5e-6;

fn main() -> anyhow::Result<()> {
    let [_, name, pairs, out, ranks] = &Vec::from_iter(std::env::args())[..] else {
        anyhow::bail!("usage: dpo MODEL PAIRS OUT RANKS");
    };
    let group = GroupConfig::new().with_ranks(ranks.parse::<usize>()?).init()?;
    let base = PretrainedConfig::new(name).init(&group)?;
    let publishing = PublishConfig::new(out);
    publishing.check(&base)?;

    // A row of a batch is one pair: the chosen answer, and then the rejected one.
    let rows = base.pairs(pairs)?;
    let context = rows.iter().flatten().map(|record| record.tokens.len()).max().unwrap_or(1);
    let loader =
        ShardedLoaderConfig::new(2).with_shuffle(0).init(&group, InMemDataset::new(rows), PackBatcher)?;

    let config = DdpConfig::new().with_sharding(Sharding::Parameters).with_max_grad_norm(1.0);
    let device = config.device(&group);
    let reference = config.init_frozen(&group, base.model(context, &device)?)?;
    let optimizer = FusedAdamWConfig::new().with_epsilon(1e-8).with_weight_decay(0.0).init()?;
    let mut policy = config.init(&group, base.model(context, &device)?, optimizer)?;

    for batch in loader.iter() {
        let batch = batch?;
        let before = reference.log_probabilities(&batch);
        let gains = (policy.model().log_probabilities(&batch) - before).reshape([-1, 2]);
        let [count, _] = gains.dims();
        let margins = gains.clone().narrow(1, 0, 1) - gains.narrow(1, 1, 1);
        policy.step_deferred(LEARNING_RATE, (-log_sigmoid(margins * BETA).mean(), count))?;
        if let Some(StepReport { step, loss: Some(loss), .. }) = policy.confirm()?
            && group.rank() == 0
        {
            println!("step {step}: loss {loss:.6}");
        }
    }
    Ok(publishing.publish(&base, &mut policy)?)
}
