//! Loads, tunes and publishes Llama, Mistral and Qwen models with [`burn_ddp`].
//!
//! ```no_run
//! use burn_ddp::{DdpConfig, FusedAdamWConfig, GroupConfig, PackBatcher, ShardedLoaderConfig};
//! use serde_json::json;
//!
//! let group = GroupConfig::new().init()?;
//! let config = DdpConfig::new();
//! let (base, model) = burn_ddp_llm::load(&group, "HuggingFaceTB/SmolLM2-135M-Instruct", 256, &config.device(&group))?;
//! let packs = base.tokenizer().packs([json!({"prompt": "Who are you?", "completion": "A crab."})], 256)?;
//! let loader = ShardedLoaderConfig::new(1).init(&group, packs, PackBatcher)?;
//! let mut replica = config.init(&group, model, FusedAdamWConfig::new().with_epsilon(1e-8).init()?)?;
//! for batch in loader.iter() {
//!     let batch = batch?;
//!     replica.step(2e-5, (replica.model().loss(&batch), batch.count))?;
//! }
//! base.publish(&mut replica, "tuned")?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Choose a revision, LoRA or a chat template | [`PretrainedConfig`] |
//! | Tokenise files that are larger than memory, and hold a share out | [`DataConfig`] |
//! | Write a loss of your own | [`Llama::logits`], [`Llama::log_probabilities`] |
//! | Choose the exported dtype | [`PublishConfig`] |

mod data;
mod error;
mod files;
mod held_out;
mod hub;
mod model;
mod pretrained;
mod publish;
mod ranks;
mod record;
mod tokenizer;

pub use data::{Data, DataConfig, Format};
pub use error::LlmError;
pub use held_out::HeldOut;
pub use model::{Llama, LlamaConfig};
pub use pretrained::{Pretrained, PretrainedConfig, load};
pub use publish::{PublishConfig, published_in};
pub use ranks::on_rank_0;
pub use tokenizer::Tokenizer;
