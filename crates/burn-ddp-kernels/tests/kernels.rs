//! The kernels against plain arithmetic and Burn's optimizers, on every device that is compiled in.

use burn::optim::decay::WeightDecayConfig;
use burn::optim::momentum::MomentumConfig;
use burn::optim::{AdamWConfig, Optimizer, SgdConfig};
use burn::tensor::{DType, Device, Shape, Tensor};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::fixed::{Fixed, Squares};
use burn_ddp_kernels::pack::{Pack, Piece, SquaredNorm};
use burn_ddp_kernels::update::{Rule, Scale, Span, SpanStep};
use burn_ddp_kernels::verdict::{Contribution, Policy, Seal, Verdict};
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

fn devices() -> Vec<Device> {
    #[cfg(feature = "cuda")]
    if std::env::var("BURN_DDP_TEST_DEVICE").as_deref() == Ok("cuda") {
        return vec![Device::cuda(0)];
    }
    #[cfg(feature = "wgpu")]
    if std::env::var("BURN_DDP_TEST_DEVICE").as_deref() == Ok("wgpu") {
        return vec![Device::wgpu(Default::default())];
    }
    vec![
        Device::flex(),
        #[cfg(feature = "cubecl-cpu")]
        Device::cpu(),
    ]
}

fn draw(rng: &mut ChaCha8Rng, len: usize) -> Vec<f32> {
    (0..len).map(|_| rng.random_range(-1.0..1.0)).collect()
}

fn tensor(values: &[f32], device: &Device) -> Tensor<1> {
    Tensor::from_data(values, device)
}

#[track_caller]
fn assert_close(tensor: Tensor<1>, expected: &[f32], tolerance: f32) {
    let values: Vec<f32> = tensor.into_data().iter().collect();
    assert_eq!(values.len(), expected.len());
    for (value, expected) in values.iter().zip(expected) {
        assert!((value - expected).abs() <= tolerance, "{value} is not {expected}");
    }
}

#[test]
fn packing_scales_casts_and_measures() {
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    for device in devices() {
        // CubeCL's CPU runtime cannot link the conversion to bf16, and WGSL has no such type.
        let lacks_bf16 = format!("{device:?}").contains("Cpu") || burn_ddp_kernels::is_wgpu(&device);
        let half = if lacks_bf16 { DType::F16 } else { DType::BF16 };
        let cases = [(3, 70_000, 0.0, DType::F32), (140, 9, 0.25, DType::F32), (5, 300, 0.5, half)];
        for (count, longest, keep, dtype) in cases {
            let mut pack = Pack { sources: vec![], pieces: vec![], keep, scale: 0.5 };
            let mut added = vec![];
            for source in 0..count {
                let skip = source % 3;
                let len = rng.random_range(longest / 2..=longest);
                let values = draw(&mut rng, skip + len);
                pack.sources.push(tensor(&values, &device).into());
                pack.pieces
                    .extend([Piece { from: Some((source, skip)), len }, Piece { from: None, len: skip }]);
                added.extend(values[skip..].iter().copied().chain(vec![0.0; skip]));
            }
            let old = draw(&mut rng, added.len());
            let shared = tensor(&old, &device).cast(dtype);
            let (bucket, norm) = pack.run(Some(shared.clone()), dtype, &device);

            let tolerance = if dtype == DType::F32 { 1e-6 } else { 2e-2 };
            let mixed: Vec<_> = old.iter().zip(&added).map(|(old, x)| keep as f32 * old + 0.5 * x).collect();
            assert_eq!(bucket.dtype(), dtype);
            assert_close(bucket, &mixed, tolerance);
            assert_close(shared, &old, tolerance);
            let squares: f64 = added.iter().map(|x| f64::from(x * x)).sum();
            assert!((SquaredNorm::total([norm]).unwrap() / squares - 1.0).abs() < 5e-4);
        }
    }
}

#[test]
fn packing_reads_strided_sources_ignores_old_contents_and_sees_nan() {
    for device in devices() {
        let matrix = tensor(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], &device).reshape([2, 3]).transpose();
        let stale = tensor(&[f32::NAN; 6], &device);
        let (bucket, _) = Pack::whole(matrix.into(), 0.0, 1.0).run(Some(stale), DType::F32, &device);
        assert_close(bucket, &[1.0, 4.0, 2.0, 5.0, 3.0, 6.0], 0.0);
        for bad in [f32::NAN, f32::INFINITY] {
            let pack = Pack::whole(tensor(&[1.0, bad], &device).into(), 0.0, 1.0);
            let (_, norm) = pack.run(None, DType::F32, &device);
            assert!(!SquaredNorm::total([norm]).unwrap().is_finite());
        }
    }
}

#[test]
fn packing_reads_any_part_of_a_tensor_in_any_order_of_its_axes() {
    let mut rng = ChaCha8Rng::seed_from_u64(4);
    for device in devices() {
        for axes in [[0, 1, 2, 3], [0, 3, 1, 2], [3, 2, 1, 0], [1, 0, 2, 3]] {
            let shape = [(); 4].map(|()| rng.random_range(1..10));
            let values = draw(&mut rng, shape.iter().product());
            let [source, expected] =
                [&device, &Device::flex()].map(|device| tensor(&values, device).reshape(shape).permute(axes));
            let start = rng.random_range(0..values.len());
            let pieces = vec![Piece { from: Some((0, start)), len: values.len() - start }];
            let pack = Pack { sources: vec![source.into()], pieces, keep: 0.0, scale: 1.0 };
            let expected = Vec::from_iter(expected.into_data().iter::<f32>().skip(start));
            assert_close(pack.run(None, DType::F32, &device).0, &expected, 0.0);
        }
    }
}

#[test]
fn storing_channels_last_changes_no_value() {
    let mut rng = ChaCha8Rng::seed_from_u64(5);
    let shapes =
        [Shape::new([5, 3, 3, 2]), Shape::new([7, 2]), Shape::new([4, 8, 1, 1]), Shape::new([16, 16, 3, 3])];
    let values = shapes.clone().map(|shape| draw(&mut rng, shape.num_elements()));
    for device in devices() {
        let shaped = |(values, shape): (&Vec<f32>, &Shape)| {
            Some(AnyTensor::from(tensor(values, &device)).reshape(shape))
        };
        let mut tensors = Vec::from_iter(values.iter().zip(&shapes).map(shaped).chain([None]));
        AnyTensor::store_channels_last(&mut tensors);
        assert!(tensors.pop().unwrap().is_none());
        for ((stored, values), shape) in tensors.into_iter().map(Option::unwrap).zip(&values).zip(&shapes) {
            assert_eq!(&stored.shape(), shape);
            assert_close(stored.flat(), values, 0.0);
        }
    }
}

#[test]
fn the_norm_of_ranges_covers_them_and_nothing_else() {
    let mut rng = ChaCha8Rng::seed_from_u64(6);
    for device in devices() {
        let mut ranges = Vec::new();
        let mut squares = 0.0;
        for len in [0, 1, 7, 256, 70_001] {
            let start = rng.random_range(0..5);
            let values = draw(&mut rng, len);
            squares += values.iter().map(|x| f64::from(x * x)).sum::<f64>();
            let flat = [vec![f32::NAN; start], values, vec![f32::NAN; 3]].concat();
            ranges.push((tensor(&flat, &device), start..start + len));
        }
        assert!((SquaredNorm::total(SquaredNorm::of_ranges(ranges)).unwrap() / squares - 1.0).abs() < 5e-4);
    }
}

#[test]
fn a_tensor_of_one_vector_is_measured() {
    for device in devices() {
        let norm = SquaredNorm::of(tensor(&[1.0, 2.0, 2.0, 4.0], &device).into());
        assert_eq!(SquaredNorm::total([norm]).unwrap(), 25.0);
    }
}

#[test]
fn packing_keeps_every_bit_of_f64() {
    for device in devices() {
        let value = 1.0 + f64::EPSILON;
        let source = Tensor::<1>::from_data([value], (&device, DType::F64));
        let (bucket, _) = Pack::whole(source.into(), 0.0, 0.5).run(None, DType::F64, &device);
        assert_eq!(bucket.into_scalar::<f64>(), value / 2.0);
    }
}

#[test]
fn views_hold_the_right_elements_at_any_offset() {
    let values: Vec<_> = (0..600).map(|value| value as f32).collect();
    for device in devices() {
        let cuts = vec![(0, Shape::new([3, 5])), (256, Shape::new([7])), (301, Shape::new([2, 2, 2]))];
        for (view, (offset, shape)) in
            AnyTensor::views(&tensor(&values, &device), cuts.clone()).into_iter().zip(cuts)
        {
            assert_eq!(view.shape(), shape);
            assert_close(view.flat().add_scalar(0.0), &values[offset..][..shape.num_elements()], 0.0);
        }
    }
}

fn assert_matches_burn<O: Optimizer>(rule: Rule, burn: O) {
    for device in devices() {
        let mut rng = ChaCha8Rng::seed_from_u64(2);
        let idle = draw(&mut rng, 5);
        let busy = draw(&mut rng, 70_001);
        let mut fused = vec![tensor(&[&idle[..], &busy].concat(), &device)];
        fused.extend(rule.state_names().iter().map(|_| Tensor::zeros([70_006], &device)));
        let mut expected = tensor(&busy, &Device::flex());
        let mut state = None;
        for time in 1..=3 {
            let gradient = draw(&mut rng, 70_006);
            let step = Some(SpanStep { lr: 0.1, weight_decay: 0.01, time });
            let spans = [Span { len: 5, step: None }, Span { len: 0, step }, Span { len: 70_001, step }];
            let decided = |weight| {
                let own = Contribution { weight, ..Contribution::default() };
                let policy = Policy { needs_finite: true, max_norm: None };
                Scale::Decided(Verdict::reach(own.into_tensor(0, 1, &device), policy))
            };
            let scale = if time == 2 { decided(2.0) } else { Scale::Known(0.5) };
            fused = rule.apply(fused, tensor(&gradient, &device), &scale, &spans);
            fused = rule.apply(fused, tensor(&[f32::NAN; 70_006], &device), &decided(0.0), &spans);
            (expected, state) =
                burn.step(0.1, expected, tensor(&gradient[5..], &Device::flex()) * 0.5, state);
        }
        let expected: Vec<_> = idle.into_iter().chain(expected.into_data().iter::<f32>()).collect();
        assert_close(fused.remove(0), &expected, 1e-5);
    }
}

#[test]
fn fused_sgd_equals_burns_and_skips_idle_spans() {
    for (momentum, nesterov) in [(0.0, false), (0.9, false), (0.9, true)] {
        let config = MomentumConfig { momentum, dampening: 0.0, nesterov };
        let burn = SgdConfig::new()
            .with_momentum(Some(config))
            .with_weight_decay(Some(WeightDecayConfig::new(0.01)));
        assert_matches_burn(Rule::Sgd { momentum: momentum as f32, nesterov }, burn.build());
    }
}

#[test]
fn fused_adamw_equals_burns_and_skips_idle_spans() {
    let rule = Rule::AdamW { beta_1: 0.9, beta_2: 0.999, epsilon: 1e-5 };
    assert_matches_burn(rule, AdamWConfig::new().with_weight_decay(0.01).build());
}

/// `burn-ddp` holds the CPU's verdict to its pure decision.
#[test]
fn every_device_reaches_the_verdict_of_the_cpu() {
    let mut rng = ChaCha8Rng::seed_from_u64(3);
    for _ in 0..100 {
        let policy = Policy { needs_finite: rng.random(), max_norm: rng.random_bool(0.5).then_some(1.0) };
        let weight = f64::from(rng.random_range(0..4));
        let [norm_sq, own_norm_sq] =
            [(); 2].map(|()| [0.0, 0.5, 40.0, 900.0, f32::INFINITY, f32::NAN][rng.random_range(0..6)]);
        let rank = rng.random_range(0..3);
        let reach = |device: &Device| {
            let [loss, norm_sq, own_norm_sq] =
                [3.0, norm_sq, own_norm_sq].map(|x| Some(tensor(&[x], device)));
            let own = Contribution { weight, loss, norm_sq, own_norm_sq };
            let verdict = Verdict::reach(own.into_tensor(rank, 3, device), policy);
            let [before, after] = [0.0, 1.0].map(|value| tensor(&[value; 2], device).into());
            (verdict.start_reading().wait().unwrap().unwrap(), verdict.choose(before, after))
        };
        let expected = reach(&Device::flex()).0;
        for (mut outcome, chosen) in devices().iter().map(reach) {
            assert_close(chosen.flat(), &[expected.goes.into(); 2], 0.0);
            assert!((outcome.scale - expected.scale).abs() <= 1e-6 * expected.scale, "{outcome:?}");
            outcome.scale = expected.scale;
            assert_eq!(format!("{outcome:?}"), format!("{expected:?}"));
            assert_eq!(outcome.own_norms_sq[rank].to_string(), own_norm_sq.to_string());
        }
    }
}

#[test]
fn a_verdict_passes_a_seal_that_holds_and_is_void_under_any_other() {
    for device in devices() {
        let own = Contribution { weight: 2.0, ..Contribution::default() }.into_tensor(0, 2, &device);
        let verdict = Verdict::reach(own, Policy { needs_finite: true, max_norm: None });
        let open = verdict.start_reading().wait().unwrap();
        assert!(open.as_ref().unwrap().goes);
        for (sum, outcome) in [(512, open), (513, None), (256, None)] {
            let sum = Tensor::from_data([sum], (&device, DType::I32));
            let sealed = verdict.clone().under(Seal { sum, expected: 512 });
            assert_eq!(sealed.start_reading().wait().unwrap(), outcome);
        }
    }
}

#[test]
fn exact_sums_have_the_same_bits_in_any_order_and_grouping() {
    let mut rng = ChaCha8Rng::seed_from_u64(27);
    for (device, len) in devices().into_iter().flat_map(|device| [(device.clone(), 7), (device, 70_000)]) {
        let mut term = |power: i32| {
            let values: Vec<_> = draw(&mut rng, len).iter().map(|value| value * 10f32.powi(power)).collect();
            (values, f64::from(rng.random_range(1..100)))
        };
        let mut terms: Vec<_> = [-6, -2, 0, 0, 2].map(&mut term).into();
        let weight: f64 = terms.iter().map(|(_, weight)| weight).sum();
        let mean_at =
            |at: usize| terms.iter().map(|(values, own)| f64::from(values[at]) * own).sum::<f64>() / weight;
        let expected: Vec<_> = (2..len).map(|at| mean_at(at) as f32).chain([0.0; 3]).collect();

        let add = |sums: Fixed, (values, weight): &(Vec<f32>, f64)| {
            let (sums, largest) = sums.add_values(tensor(values, &device).into(), *weight);
            assert_eq!(
                largest.into_scalar::<f32>(),
                values.iter().map(|value| value.abs()).fold(0.0, f32::max)
            );
            sums
        };
        let pieces = [Piece { from: Some((0, 1)), len: len - 1 }, Piece { from: None, len: 3 }];
        let mut means = Vec::new();
        for on_a_rank in [5, 2, 1] {
            terms.shuffle(&mut rng);
            let mut total = Fixed::zeros(len + 1, &device);
            for own in terms.chunks(on_a_rank) {
                let sums = own.iter().fold(Fixed::zeros(len, &device), add);
                total = total.add_sums(Fixed::join(&[sums], &pieces, &device).into_tensor(), 1..len + 2);
            }
            let mean = total.into_mean(weight, DType::F32, &device);
            assert_close(mean.clone(), &expected, 3e-5);
            means.push(mean.into_data());
        }
        assert!(means.iter().all(|mean| *mean == means[0]));
    }
}

#[test]
fn a_sum_of_squares_does_not_depend_on_its_cuts() {
    let mut rng = ChaCha8Rng::seed_from_u64(28);
    let device = Device::flex();
    let squares_of = |parts: &[&[f32]]| {
        let mut squares = Squares::default();
        parts.iter().for_each(|part| squares.add(tensor(part, &device).into()));
        squares
    };
    for scale in [1e-42, 1e-3, 1.0, 3e38] {
        let values: Vec<_> = draw(&mut rng, 70_000).iter().map(|value| value * scale).collect();
        let (first, second) = values.split_at(rng.random_range(1..values.len()));
        let whole = squares_of(&[&values]);
        assert_eq!(squares_of(&[second, first]), whole);
        let expected: f64 = values.iter().map(|value| f64::from(*value).powi(2)).sum();
        assert!((whole.total() / expected - 1.0).abs() < 1e-12, "{} is not {expected}", whole.total());
    }
    assert_eq!(squares_of(&[&[1.0, f32::NAN]]).total(), f64::INFINITY);
}

/// Otherwise a run that is meant for plane operations could pass without them.
#[test]
#[cfg(feature = "wgpu")]
#[ignore = "needs an adapter with subgroups"]
fn wgpu_has_planes_and_gives_each_team_its_own_cube() {
    use burn_ddp_kernels::cube::team::Team;
    let device = Device::wgpu(Default::default());
    let burn::backend::DispatchDevice::Cube(cube) = device.as_dispatch() else { unreachable!() };
    let team = Team::new(&cube.client(), 1, 1);
    assert!(team.units >= 4, "{team:?}");
    assert_eq!(team.grid(&cube.client(), 5).1.y, 1);
}

#[test]
fn packs_norms_updates_and_exact_sums_have_the_same_bits_on_any_number_of_threads() {
    const LEN: usize = 700_001;
    let device = Device::flex();
    let mut rng = ChaCha8Rng::seed_from_u64(9);
    let [gradient, old] = [(); 2].map(|()| tensor(&draw(&mut rng, LEN), &device));
    let results = || {
        let (bucket, norm) =
            Pack::whole(gradient.clone().into(), 0.5, 0.3).run(Some(old.clone()), DType::F32, &device);
        let mut squares = Squares::default();
        squares.add(bucket.clone().into());
        let norms =
            [norm, SquaredNorm::of(bucket.clone().into())].map(|norm| SquaredNorm::total([norm]).unwrap());
        let (sums, largest) = Fixed::zeros(LEN, &device).add_values(bucket.clone().into(), 3.0);
        let rule = Rule::AdamW { beta_1: 0.9, beta_2: 0.999, epsilon: 1e-8 };
        let span = Span { len: LEN, step: Some(SpanStep { lr: 0.1, weight_decay: 0.01, time: 2 }) };
        let state = vec![old.clone(), gradient.clone(), old.clone().abs()];
        let mut tensors = rule.apply(state, bucket.clone(), &Scale::Known(0.7), &[span]);
        tensors.extend([bucket, largest, sums.into_mean(3.0, DType::F32, &device)]);
        (
            norms,
            squares,
            Vec::from_iter(tensors.into_iter().map(|tensor| tensor.into_data().as_bytes().to_vec())),
        )
    };
    let on = |threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(results);
    let alone = on(1);
    for threads in [2, 3, 7] {
        assert!(on(threads) == alone, "{threads} threads");
    }
}

#[cfg(feature = "cubecl-cpu")]
#[test]
fn a_graph_refuses_other_inputs_and_another_stream() {
    use burn::backend::fusion::custom::StreamId;
    use burn_ddp_kernels::cube::replay::Graph;

    let device = Device::cpu();
    let input = || tensor(&[1.0, 2.0], &device);
    let graph = Graph::capture(vec![input().into_dispatch()], &|tensors| tensors).unwrap();
    let run = |inputs: Vec<Tensor<1>>| {
        let outputs = graph.run(inputs.into_iter().map(Tensor::into_dispatch).collect(), &|tensors| tensors);
        outputs.map(|mut outputs| Tensor::<1>::from_dispatch(outputs.remove(0)))
    };
    assert_close(run(vec![tensor(&[3.0, 4.0], &device)]).unwrap(), &[3.0, 4.0], 0.0);
    for inputs in [vec![], vec![tensor(&[1.0; 3], &device)], vec![input().cast(DType::F16)]] {
        assert!(run(inputs).unwrap_err().contains("differ from the captured ones"));
    }
    assert!(StreamId::allocate().executes(|| run(vec![input()])).unwrap_err().contains("another stream"));
}
