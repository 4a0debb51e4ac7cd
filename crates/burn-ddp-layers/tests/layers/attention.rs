//! Causal attention, and the modules that are built from it.

use burn::module::Module;
use burn::nn::attention::generate_autoregressive_mask;
use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderInput};
use burn::nn::{Linear, RmsNormConfig, RotaryEncodingConfig};
use burn::tensor::activation::softmax;
use burn::tensor::{Device, Distribution, Int, Tensor};
use burn_ddp_layers::{self as layers, AttentionMask, Kernels};

use crate::harness::{Case, check, check_bf16, check_fused, distance, read};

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
    let (query, key) = if !case.is_offset() || case.flip() {
        (case.weight(shapes[0]), case.activation(shapes[1]))
    } else {
        (case.activation(shapes[0]), case.weight(shapes[1]) / 1024.0)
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
fn attention_in_bf16_pairs_matches_burn() {
    check_bf16(16, |case| attend(case, &[1, 2, 7, 33, 65]));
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
        let width = heads * case.pick(&[5, 16]);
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
        case.finish(if case.is_reference {
            model.forward(TransformerEncoderInput::new(x).mask_attn(mask))
        } else {
            layers::causal_transformer(&model, x)
        });
    });
}

/// Its scores are about 200, which half precision would round by up to an eighth.
#[test]
fn large_scores_keep_their_digits_in_half_precision() {
    for width in [6, 8] {
        check(6, |case| {
            let dtype = case.dtype;
            let shape = [1, 2, 20, width];
            let query = case.weight(shape) + 6.0;
            let key = case.weight(shape) / 4.0 + 4.0 * f64::from(case.is_coarse);
            let value = case.weight(shape);
            // Burn's own operations in half precision would set the bound far too high.
            let wide = |x: Tensor<4>| if dtype.size() == 2 { x.cast(burn::tensor::DType::F32) } else { x };
            let y = if case.is_reference {
                composed(wide(query), wide(key), wide(value)).cast(dtype)
            } else {
                layers::causal_attention(query, key, value)
            };
            case.compare_also("output", y);
        });
    }
}

fn attend_as_a_llama(case: &mut Case, widths: &[usize], may_have_norms: bool) {
    let [batch, positions, inputs] = [case.pick(&[1, 2]), case.pick(&[3, 18]), case.pick(&[7, 16])];
    let width = case.pick(widths);
    let shared = case.pick(&[1, 2]);
    let heads = shared * case.pick(&[1, 3]);
    let x = case.weight([batch, positions, inputs]);
    let has_biases = case.flip();
    let projections = [heads, shared, shared].map(|heads| Linear {
        weight: case.matrix(inputs, heads * width),
        bias: has_biases.then(|| case.param([heads * width])),
    });
    let norms = (may_have_norms && case.flip()).then(|| {
        [(); 2].map(|()| burn::nn::RmsNorm {
            gamma: case.param([width]),
            ..RmsNormConfig::new(width).init(&case.device)
        })
    });
    let rotary = RotaryEncodingConfig::new(batch * positions, width).init(&case.device);
    if !case.is_reference {
        let norms = norms.as_ref().map(|norms| norms.each_ref());
        return case.finish(layers::rotary_attention(
            projections.each_ref(),
            norms,
            &rotary,
            x,
            &AttentionMask::causal(),
            0.0,
        ));
    }
    // The table has a cosine and a sine for each pair of columns, twice over.
    let table = rotary.freq_complex.cast(case.dtype).reshape([batch, 1, positions, width / 2, 4]);
    let [cosine, sine] = [0, 1].map(|index| table.clone().narrow(4, index, 1).squeeze_dim::<4>(4));
    let [query, key, value] = [0, 1, 2].map(|index| {
        let y = projections[index]
            .forward(x.clone())
            .reshape([batch as i32, positions as i32, -1, width as i32])
            .swap_dims(1, 2);
        if index == 2 {
            return y;
        }
        let y = norms.iter().fold(y, |y, norms| {
            let scale = (y.clone().square().mean_dim(3) + norms[index].epsilon).sqrt();
            y / scale * norms[index].gamma.val().unsqueeze()
        });
        let [low, high] = [0, width / 2].map(|start| y.clone().narrow(3, start, width / 2));
        let turned = [
            low.clone() * cosine.clone() - high.clone() * sine.clone(),
            high * cosine.clone() + low * sine.clone(),
        ];
        Tensor::cat(turned.into(), 3)
    });
    case.finish(composed(query, key, value).swap_dims(1, 2).flatten::<3>(2, 3));
}

/// On a GPU its three projections are one product, and their result stays in one piece.
#[test]
fn a_llamas_attention_matches_burn() {
    check(18, |case| attend_as_a_llama(case, &[6, 16], true));
}

#[test]
fn cudnns_attention_takes_joined_projections() {
    check_fused(4, |case| attend_as_a_llama(case, &[8, 16], false));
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
