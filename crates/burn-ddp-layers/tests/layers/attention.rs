//! Causal attention, and the modules that are built from it.

use burn::module::Module;
use burn::nn::Linear;
use burn::nn::attention::generate_autoregressive_mask;
use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderInput};
use burn::tensor::activation::softmax;
use burn::tensor::{Device, Distribution, Int, Tensor};
use burn_ddp_layers::{self as layers, Kernels};

use crate::harness::{Case, check, distance, read};

fn composed(query: Tensor<4>, key: Tensor<4>, value: Tensor<4>) -> Tensor<4> {
    let [batch, heads, queries, width] = query.dims();
    let [_, shared, keys, _] = key.dims();
    let device = query.device();
    let owners = Tensor::<1, Int>::arange(0..heads as i64, &device) / (heads / shared) as i64;
    let scores = query.matmul(key.select(1, owners.clone()).swap_dims(2, 3)) / (width as f64).sqrt();
    let later = generate_autoregressive_mask(1, keys, &device).narrow(1, keys - queries, queries);
    let scores =
        scores.mask_fill(later.unsqueeze::<4>().expand([batch, heads, queries, keys]), f32::NEG_INFINITY);
    softmax(scores, 3).matmul(value.select(1, owners))
}

fn attend(case: &mut Case, positions: &[usize]) {
    let batch = case.pick(&[1, 2]);
    let shared = case.pick(&[1, 2]);
    let group = case.pick(&[1, 3]);
    let queries = case.pick(positions);
    let keys = queries + case.pick(&[0, 0, 0, 9]);
    let width = case.pick(&[1, 5, 16, 64, 72]);
    let value_width = case.pick(&[width, width, 19]);
    // Large queries against keys of deviation 1 would make every weight 0 or 1. The gradients would then
    // be rounding noise, in f64 too. So a large mean goes to the keys, or to queries that meet small keys.
    let shapes = [[batch, shared * group, queries, width], [batch, shared, keys, width]];
    let (query, key) = match !case.is_offset() || case.flip() {
        true => (case.weight(shapes[0]), case.activation(shapes[1])),
        false => (case.activation(shapes[0]), case.weight(shapes[1]) / 1024.0),
    };
    let value = case.activation([batch, shared, keys, value_width]);
    let attend = if case.is_reference { composed } else { layers::causal_attention };
    case.finish(attend(query, key, value));
}

#[test]
fn attention_matches_burn() {
    check(90, |case| attend(case, &[1, 2, 7, 33, 64, 65]));
}

#[test]
fn attention_over_several_blocks_matches_burn() {
    check(4, |case| attend(case, &[270, 401]));
}

/// On a GPU its query, key and value are one node, and its residuals are added within the products.
#[test]
fn a_transformers_block_matches_burn() {
    check(18, |case| {
        let heads = case.pick(&[1, 3]);
        let positions = case.pick(&[2, 9]);
        let width = heads * case.pick(&[5, 8]);
        let config = TransformerEncoderConfig::new(width, 12, heads, 1).with_norm_first(case.flip());
        let mut model = config.with_dropout(0.0).init(&case.device);
        let x = case.weight([2, positions, width]);
        let layer = &mut model.layers[0];
        let attention = &mut layer.mha;
        for linear in [&mut attention.query, &mut attention.value, &mut attention.output] {
            *linear = case.linear(width, width);
        }
        // A key's bias changes no softmax, so its gradient would be rounding noise.
        attention.key = Linear { bias: None, weight: case.matrix(width, width) };
        layer.pwff.linear_inner = case.linear(width, 12);
        layer.pwff.linear_outer = case.linear(12, width);
        for norm in [&mut layer.norm_1, &mut layer.norm_2] {
            norm.gamma = case.param([width]);
            norm.beta = Some(case.param([width]));
        }
        let mask = generate_autoregressive_mask(2, positions, &case.device);
        case.finish(match case.is_reference {
            true => model.forward(TransformerEncoderInput::new(x).mask_attn(mask)),
            false => layers::causal_transformer(&model, x),
        });
    });
}

#[test]
fn attention_on_burns_path_is_causal_and_shares_heads() {
    let device = Device::flex();
    let [query, key, value] = [[2, 6, 4, 8], [2, 2, 7, 8], [2, 2, 7, 3]]
        .map(|shape| Tensor::<4>::random(shape, Distribution::Default, &device));
    let expected = read(composed(query.clone(), key.clone(), value.clone()));
    let result = Kernels::Burn.scope(|| layers::causal_attention(query, key, value));
    assert!(distance(&read(result), &expected) < 1e-6);
}

#[test]
fn a_transformer_equals_burns_under_its_autoregressive_mask() {
    let device = Device::flex();
    for (norm_first, quiet_softmax) in [(true, false), (false, false), (true, true)] {
        let config = TransformerEncoderConfig::new(24, 40, 3, 2).with_norm_first(norm_first);
        let mut model = config.with_quiet_softmax(quiet_softmax).init(&device).valid();
        for layer in &mut model.layers {
            // Equal norms could be exchanged unnoticed.
            layer.norm_1.gamma = layer.norm_1.gamma.clone().map(|gamma| gamma * 1.5);
        }
        let x = Tensor::<3>::random([2, 11, 24], Distribution::Normal(0.0, 1.0), &device);
        let input =
            TransformerEncoderInput::new(x.clone()).mask_attn(generate_autoregressive_mask(2, 11, &device));
        assert!(distance(&read(layers::causal_transformer(&model, x)), &read(model.forward(input))) < 1e-5);
    }
}
