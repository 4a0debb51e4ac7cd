//! Attention under each kind of mask, with and without dropout.

use std::ops::Range;
use std::panic::catch_unwind;

use burn::module::Module;
use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderInput};
use burn::tensor::activation::softmax;
use burn::tensor::{Bool, Device, Distribution, Int, Tensor, TensorData};
use burn_ddp_layers::internal::with_fixed_dropout;
use burn_ddp_layers::{self as layers, AttentionMask, Kernels};

use crate::harness::{Case, check, check_fused, distance, read, subjects};

/// A mask, as a rule for each pair of a query and a key.
struct Rule {
    is_causal: bool,
    window: Option<usize>,
    documents: Option<Vec<Vec<usize>>>,
    unpadded: Option<Vec<Range<usize>>>,
}

impl Rule {
    fn draw(case: &mut Case, batch: usize, keys: usize) -> Self {
        let documents = |case: &mut Case| {
            let mut left = keys;
            let mut take = |_| {
                let length = case.pick(&[0, 1, 3, keys / 3, keys / 2, keys]).min(left);
                left -= length;
                length
            };
            Vec::from_iter((0..4).map(&mut take))
        };
        let unpadded =
            |case: &mut Case| case.pick(&[0, 0, keys / 2])..case.pick(&[keys, keys - keys / 3, keys / 2]);
        Self {
            is_causal: case.flip(),
            window: case.pick(&[None, None, Some(1), Some(6), Some(70), Some(usize::MAX)]),
            documents: case.flip().then(|| (0..batch).map(|_| documents(case)).collect()),
            unpadded: case.pick(&[false, false, true]).then(|| (0..batch).map(|_| unpadded(case)).collect()),
        }
    }

    fn mask(&self) -> AttentionMask {
        let mut mask = if self.is_causal { AttentionMask::causal() } else { AttentionMask::bidirectional() };
        if let Some(documents) = &self.documents {
            mask = mask.with_documents(documents.clone());
        }
        if let Some(unpadded) = &self.unpadded {
            mask = mask.with_padding(unpadded.clone());
        }
        mask.with_window(self.window)
    }

    fn sees(&self, row: usize, position: usize, key: usize) -> bool {
        let document =
            |lengths: &[usize], at| (1..=lengths.len()).find(|end| at < lengths[..*end].iter().sum());
        let is_same = |lengths: &[usize]| {
            document(lengths, key).is_some_and(|own| document(lengths, position) == Some(own))
        };
        (!self.is_causal || key <= position)
            && self.window.is_none_or(|window| position.abs_diff(key) < window)
            && self.documents.as_ref().is_none_or(|documents| is_same(&documents[row]))
            && self.unpadded.as_ref().is_none_or(|unpadded| unpadded[row].contains(&key))
    }

    fn hidden(&self, [batch, heads, queries, keys]: [usize; 4], device: &Device) -> Tensor<4, Bool> {
        let is_hidden = |at: usize| {
            !self.sees(at / keys / queries, at / keys % queries + keys.saturating_sub(queries), at % keys)
        };
        let hidden =
            TensorData::new((0..batch * queries * keys).map(is_hidden).collect(), [batch, 1, queries, keys]);
        Tensor::<4, Bool>::from_data(hidden, device).expand([batch, heads, queries, keys])
    }
}

/// Which weights the fixed dropout keeps. Under equal scores and values that pick out a key, the output is the weights.
fn kept([batch, heads, queries, keys]: [usize; 4], dropout: f64) -> TensorData {
    let device = &Device::flex().autodiff();
    let [query, key] = [queries, keys].map(|positions| Tensor::zeros([batch, heads, positions, 1], device));
    let value = Tensor::<2>::eye(keys, device).unsqueeze::<4>().expand([batch, heads, keys, keys]);
    let weights =
        with_fixed_dropout(|| layers::attention(query, key, value, &AttentionMask::bidirectional(), dropout));
    weights.sign().into_data()
}

fn attend(case: &mut Case, positions: &[usize], kernels: Option<Kernels>) {
    let batch = case.pick(&[1, 2]);
    let shared = case.pick(&[1, 2]);
    let heads = shared * case.pick(&[1, 3]);
    let queries = case.pick(positions);
    let mut keys = queries + case.pick(&[0, 0, 0, 9]);
    let width = case.pick(&[5, 16]);
    let dropout = case.pick(&[0.0, 0.25]);
    // cuDNN, which would take that width in half precision, draws another mask.
    let width = if dropout > 0.0 && case.is_coarse && crate::harness::has_cudnn() { 17 } else { width };
    let rule = Rule::draw(case, batch, keys);
    if rule.mask() == AttentionMask::bidirectional() {
        keys = case.pick(&[keys, queries.div_ceil(2)]);
    }
    attend_under(case, &rule, [batch, heads, queries, keys], [shared, width], dropout, kernels);
}

fn attend_under(
    case: &mut Case,
    rule: &Rule,
    shape @ [batch, heads, queries, keys]: [usize; 4],
    [shared, width]: [usize; 2],
    dropout: f64,
    kernels: Option<Kernels>,
) {
    let query = case.weight([batch, heads, queries, width]);
    let key = case.weight([batch, shared, keys, width]);
    let value = case.activation([batch, shared, keys, width]);
    if !case.is_reference {
        let attend = || with_fixed_dropout(|| layers::attention(query, key, value, &rule.mask(), dropout));
        return case.finish(match kernels {
            Some(kernels) => kernels.scope(attend),
            None => attend(),
        });
    }
    let owners = Tensor::<1, Int>::arange(0..heads as i64, &case.device) / (heads / shared) as i64;
    let hidden = rule.hidden(shape, &case.device);
    let scores = query.matmul(key.select(1, owners.clone()).swap_dims(2, 3)) / (width as f64).sqrt();
    let weights = softmax(scores.mask_fill(hidden.clone(), -1e4), 3).mask_fill(hidden, 0.0);
    let kept = Tensor::from_data(kept(shape, dropout), (&case.device, case.dtype));
    case.finish((weights * kept / (1.0 - dropout)).matmul(value.select(1, owners)));
}

#[test]
fn masked_attention_matches_burn() {
    check(150, |case| attend(case, &[1, 2, 7, 33, 65], None));
}

#[test]
fn masked_attention_over_several_blocks_matches_burn() {
    check(6, |case| attend(case, &[270, 401], None));
}

#[test]
fn cudnns_attention_matches_burn_under_every_mask() {
    check_fused(24, |case| {
        let batch = case.pick(&[1, 2]);
        let shared = case.pick(&[1, 2]);
        let heads = shared * case.pick(&[1, 3]);
        let queries = case.pick(&[7, 33, 65, 130]);
        let mut keys = queries + case.pick(&[0, 0, 9]);
        let mut rule = Rule::draw(case, batch, keys);
        // A window of one key is left to our own kernels.
        rule.window = rule.window.map(|window| window.max(2));
        if rule.mask() == AttentionMask::bidirectional() {
            keys = case.pick(&[keys, queries.div_ceil(2)]);
        }
        let width = case.pick(&[8, 24]);
        attend_under(case, &rule, [batch, heads, queries, keys], [shared, width], 0.0, None);
    });
}

#[test]
fn burns_path_has_the_same_masks() {
    for seed in 0..60 {
        let [expected, own] = [true, false].map(|is_reference| {
            let mut case = Case::new(seed, &Device::flex(), burn::tensor::DType::F64);
            case.is_reference = is_reference;
            attend(&mut case, &[1, 7, 12], Some(Kernels::Burn));
            case.results().to_vec()
        });
        for ((name, own), (_, expected)) in own.iter().zip(&expected) {
            let largest = distance(expected, &vec![0.0; expected.len()]);
            assert!(distance(own, expected) <= 1e-6 * largest.max(1.0), "seed {seed}: {name}");
        }
    }
}

#[test]
fn dropout_keeps_its_share_of_each_heads_weights_and_heads_differ() {
    let kept: Vec<f64> = kept([2, 2, 100, 100], 0.25).iter().collect();
    let heads = Vec::from_iter(kept.chunks(100 * 100));
    for (head, next) in heads.iter().zip(heads.iter().cycle().skip(1)) {
        let both: f64 = head.iter().zip(*next).map(|(own, other)| own * other).sum();
        assert!(
            (head.iter().sum::<f64>() / 1e4 - 0.75).abs() < 0.02 && (both / 1e4 - 0.75 * 0.75).abs() < 0.02
        );
    }
}

#[test]
fn on_the_cpu_a_document_gets_the_bits_that_it_gets_alone_even_beside_nan() {
    let device = &Device::flex();
    let own = Tensor::<4>::random([1, 2, 70, 8], Distribution::Default, device);
    let other = Tensor::<4>::full([1, 2, 30, 8], f32::NAN, device);
    let row = Tensor::cat(vec![other.clone(), own.clone(), other], 2);
    let mask = AttentionMask::causal().with_documents(vec![vec![30, 70]]);
    let packed = layers::attention(row.clone(), row.clone(), row, &mask, 0.0);
    assert_eq!(
        read(packed.clone().narrow(2, 30, 70)),
        read(layers::causal_attention(own.clone(), own.clone(), own))
    );
    assert!(read(packed.narrow(2, 100, 30)).iter().all(|value| *value == 0.0));
}

#[test]
fn an_encoder_equals_burns_under_its_padding_mask_and_drops_as_burns_path_does() {
    for (kernels, device, _) in subjects() {
        let device = &device.autodiff();
        let model = TransformerEncoderConfig::new(24, 40, 3, 1).init(device);
        let x = Tensor::<3>::random([2, 11, 24], Distribution::Normal(0.0, 1.0), device);
        let mask = AttentionMask::bidirectional().with_padding(vec![0..11, 0..6]);
        let ours = kernels.scope(|| with_fixed_dropout(|| layers::transformer(&model, x.clone(), &mask)));
        let evaluated = kernels.scope(|| layers::transformer(&model.valid(), x.clone().inner(), &mask));

        let flex = &Device::flex().autodiff();
        let model = model.to_device(flex);
        let x = Tensor::<3>::from_data(x.into_data(), flex);
        let composed =
            Kernels::Burn.scope(|| with_fixed_dropout(|| layers::transformer(&model, x.clone(), &mask)));
        let padding =
            Tensor::<1, Int>::arange(0..22, &Device::flex()).greater_equal_elem(17).reshape([2, 11]);
        let burns = read(model.valid().forward(TransformerEncoderInput::new(x.inner()).mask_pad(padding)));
        assert!(distance(&read(evaluated), &burns) < 0.01);
        assert!(distance(&read(ours.clone()), &read(composed)) < 0.01 && distance(&read(ours), &burns) > 0.1);
    }
}

#[test]
fn a_mask_that_does_not_fit_is_named() {
    let causal = AttentionMask::causal;
    for (mask, dropout, cause) in [
        (causal().with_window(0), 0.0, "window is 0"),
        (causal().with_documents(vec![vec![2]]), 0.0, "has 1 rows, but the batch has 2"),
        (causal().with_documents(vec![vec![2], vec![3, 2]]), 0.0, "5 positions, but there are 4 keys"),
        (causal().with_padding(vec![0..4, 1..5]), 0.0, "1..5, but there are 4 keys"),
        (causal(), 1.0, "dropout is 1"),
    ] {
        let x = || Tensor::<4>::ones([2, 1, 4, 3], &Device::flex());
        let panic = catch_unwind(|| drop(layers::attention(x(), x(), x(), &mask, dropout))).unwrap_err();
        assert!(panic.downcast::<String>().unwrap().contains(cause), "{cause}");
    }
}
