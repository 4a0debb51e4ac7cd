//! Direct preference optimisation (Rafailov et al., 2023): dpo MODEL PAIRS.jsonl OUT RANKS

use burn::data::dataset::InMemDataset;
use burn::tensor::activation::log_sigmoid;
use burn_ddp::{
    DdpConfig, FusedAdamWConfig, GroupConfig, PackBatcher, ShardedLoaderConfig, Sharding, StepReport,
};
use serde_json::{Deserializer, Value, json};

const BETA: f64 = 0.1;
const LEARNING_RATE: f64 = 5e-6;

fn main() -> anyhow::Result<()> {
    let [_, name, pairs, out, ranks] = &Vec::from_iter(std::env::args())[..] else {
        anyhow::bail!("usage: dpo MODEL PAIRS.jsonl OUT RANKS");
    };
    let group = GroupConfig::new().with_ranks(ranks.parse::<usize>()?).init()?;
    let base = burn_ddp_llm::PretrainedConfig::new(name).init(&group)?;

    // A row of a batch is one pair: the chosen answer, and then the rejected one.
    let mut rows = Vec::new();
    for pair in Deserializer::from_slice(&std::fs::read(pairs)?).into_iter::<Value>() {
        let pair = pair?;
        let records =
            ["chosen", "rejected"].map(|side| json!({"prompt": pair["prompt"], "completion": pair[side]}));
        let row = base.tokenizer().sequences(records)?;
        anyhow::ensure!(row.len() == 2, "each side of a pair must be one answer");
        rows.push(row);
    }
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
    Ok(base.publish(&mut policy, out)?)
}
