//! Llama and its relatives, as `transformers` describes and stores them. Nothing here knows of ranks.

mod config;
mod llama;
mod rope;

pub use config::LlamaConfig;
pub use llama::Llama;
