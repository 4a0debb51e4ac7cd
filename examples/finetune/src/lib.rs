//! Llama-architecture models, as `transformers` describes and stores them. Nothing here knows of ranks.

mod config;
mod llama;

pub use config::LlamaConfig;
pub use llama::Llama;
