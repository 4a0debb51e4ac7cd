// A model that knows nothing of burn-ddp. `nn` is whatever the file that includes this has imported.

use burn::prelude::*;
use nn::attention::{MhaInput, MultiHeadAttention, MultiHeadAttentionConfig, generate_autoregressive_mask};
use nn::conv::*;
use nn::loss::CrossEntropyLossConfig;
use nn::norm::{Normalization, NormalizationConfig};
use nn::pool::*;
use nn::transformer::*;
use nn::{
    BatchNorm, BatchNormConfig, BiGru, BiGruConfig, BiLstm, BiLstmConfig, Embedding, EmbeddingConfig, Gelu,
    GroupNormConfig, Linear, LinearConfig, PaddingConfig2d, PositionalEncoding, PositionalEncodingConfig, Tanh,
};

#[derive(Module, Debug)]
pub struct Model {
    stem: Conv2d,
    batch_norm: BatchNorm,
    pool: MaxPool2d,
    grouped: Conv2d,
    norm: Normalization,
    up: ConvTranspose2d,
    smooth: AvgPool2d,
    along: Conv1d,
    lstm: BiLstm,
    gru: BiGru,
    words: Embedding,
    positions: PositionalEncoding,
    encoder: TransformerEncoder,
    decoders: Vec<TransformerDecoder>,
    attention: MultiHeadAttention,
    head: Linear,
}

impl Model {
    pub fn new(device: &Device) -> Self {
        let decoder = TransformerDecoderConfig::new(8, 12, 2, 1).with_dropout(0.0);
        Self {
            stem: Conv2dConfig::new([2, 4], [3, 3]).with_padding(PaddingConfig2d::Same).init(device),
            batch_norm: BatchNormConfig::new(4).init(device),
            pool: MaxPool2dConfig::new([2, 2]).init(),
            grouped: Conv2dConfig::new([4, 6], [1, 1]).with_groups(2).init(device),
            norm: NormalizationConfig::Group(GroupNormConfig::new(2, 6)).init(device),
            up: ConvTranspose2dConfig::new([6, 3], [2, 2]).with_stride([2, 2]).init(device),
            smooth: AvgPool2dConfig::new([2, 2]).init(),
            along: Conv1dConfig::new(3, 5, 2).init(device),
            lstm: BiLstmConfig::new(5, 3, true).init(device),
            gru: BiGruConfig::new(6, 4, true).with_batch_first(false).init(device),
            words: EmbeddingConfig::new(7, 8).init(device),
            positions: PositionalEncodingConfig::new(8).with_max_sequence_size(9).init(device),
            encoder: TransformerEncoderConfig::new(8, 12, 2, 2).with_dropout(0.0).init(device),
            decoders: [false, true].map(|first| decoder.clone().with_norm_first(first).init(device)).into(),
            attention: MultiHeadAttentionConfig::new(8, 2).with_dropout(0.0).init(device),
            head: LinearConfig::new(8, 7).init(device),
        }
    }

    /// `images` are `[3, 2, 4, 6]`, and `tokens` `[3, 4]`.
    pub fn loss(&self, images: Tensor<4>, tokens: Tensor<2, Int>) -> Tensor<1> {
        let device = images.device();
        let x = self.pool.forward(Gelu::new().forward(self.batch_norm.forward(self.stem.forward(images))));
        let x = self.smooth.forward(self.up.forward(Tanh.forward(self.norm.forward(self.grouped.forward(x)))));
        let (x, _) = self.lstm.forward(self.along.forward(x.flatten(2, 3)).swap_dims(1, 2), None);
        let (x, last) = self.gru.forward(x.swap_dims(0, 1), None);
        let x = x.swap_dims(0, 1) + last.swap_dims(0, 1).reshape([3, 1, 8]);

        let lengths = Tensor::<2, Int>::from_data([[5], [3], [4]], &device).expand([3, 5]);
        let padding = Tensor::<1, Int>::arange(0..5, &device).expand([3, 5]).greater_equal(lengths);
        let memory = self.encoder.forward(TransformerEncoderInput::new(x).mask_pad(padding.clone()));
        let words = self.positions.forward(self.words.forward(tokens.clone()));
        let x = self.decoders.iter().fold(words, |x, decoder| {
            let input = TransformerDecoderInput::new(x, memory.clone()).memory_mask_pad(padding.clone());
            decoder.forward(input.target_mask_attn(generate_autoregressive_mask(3, 4, &device)))
        });
        let x = x.clone() + self.attention.forward(MhaInput::new(x, memory.clone(), memory)).context;
        let loss = CrossEntropyLossConfig::new().with_pad_tokens(Some(vec![0])).init(&device);
        loss.forward(self.head.forward(x).flatten(0, 1), tokens.flatten(0, 1))
    }
}
