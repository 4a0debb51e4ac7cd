//! Cross-entropy, alone or joined to the output projection.

use burn::tensor::activation::log_softmax;
use burn::tensor::{DType, Int, Tensor};
use burn_ddp_kernels::AnyTensor;

use crate::engine::{Choice, Engine, run};
use crate::family::Family;
use crate::node::{Input, Node};
use crate::shapes::{check_linear, require};

/// The mean cross-entropy of `logits`, `[rows, classes]`, over the rows whose target is not negative.
///
/// It is f32 for half-precision logits, and 0 if no row counts. A target past the last class is a panic
/// on the CPU, and makes the CubeCL kernel's loss NaN.
#[track_caller]
pub fn cross_entropy(logits: Tensor<2>, targets: Tensor<1, Int>) -> Tensor<1> {
    cross_entropy_smoothed(logits, targets, 0.0)
}

/// [`cross_entropy`] with label smoothing: the share `smoothing` of each target is spread evenly over all classes.
#[track_caller]
#[doc(alias("label_smoothing"))]
pub fn cross_entropy_smoothed(logits: Tensor<2>, targets: Tensor<1, Int>, smoothing: f64) -> Tensor<1> {
    const LAYER: &str = "cross_entropy";
    check_smoothing(LAYER, smoothing);
    let shape = logits.dims();
    let targets = targets.without_autodiff();
    check_targets(LAYER, ("logits", shape), &targets);
    crate::inputs::note_targets(&logits, &targets);
    require(shape[1] > 0, LAYER, [("logits", &shape), ("targets", &targets.dims())], "there must be a class");
    let Some(engine) = Choice::new(Family::Losses, LAYER, &logits).engine() else {
        return composed(logits, targets, smoothing);
    };

    let node = Node::new([Some(Input::new(logits))]);
    if shape[0] == 0 {
        return node.zeros(&[1], DType::F32);
    }
    let count = count(Some(engine), &targets, DType::F32);
    let losses = run!(engine, cross_entropy::losses(node.input(0).typed(), targets.clone(), smoothing));
    let loss = sum(Some(engine), losses) / count.clone();
    node.finish_as(loss.into(), [true], move |dy, pass| {
        let logits = pass.take(0).typed();
        let scale = dy.typed() / count;
        pass.give(0, run!(engine, cross_entropy::losses_and_gradient(logits, targets, smoothing, scale)).1);
    })
}

/// [`cross_entropy`] of `input · weight + bias`, which holds only a few rows' logits at a time.
///
/// `weight` is `[width, classes]`: a `Linear`'s `weight.val()`, or a tied `Embedding`'s, transposed. In
/// training the gradients are computed along with the loss, and wait for backward.
#[track_caller]
pub fn linear_cross_entropy(
    input: Tensor<2>,
    weight: Tensor<2>,
    bias: Option<Tensor<1>>,
    targets: Tensor<1, Int>,
) -> Tensor<1> {
    linear_cross_entropy_smoothed(input, weight, bias, targets, 0.0)
}

/// [`linear_cross_entropy`] with the label smoothing of [`cross_entropy_smoothed`].
#[track_caller]
pub fn linear_cross_entropy_smoothed(
    input: Tensor<2>,
    weight: Tensor<2>,
    bias: Option<Tensor<1>>,
    targets: Tensor<1, Int>,
    smoothing: f64,
) -> Tensor<1> {
    const LAYER: &str = "linear_cross_entropy";
    check_smoothing(LAYER, smoothing);
    let dtype = input.dtype();
    let shape = input.dims();
    let targets = targets.without_autodiff();
    check_joined(LAYER, &input, &weight, bias.as_ref(), &targets);
    let choice = Choice::new(Family::Losses, LAYER, &input).multiplying();
    let Some(engine) = choice.with_matrix(&weight).with(bias.as_ref()).engine() else {
        return composed(burn::tensor::module::linear(input, weight.cast(dtype), bias), targets, smoothing);
    };

    let node = Node::new([Some(Input::new(input)), Some(Input::new(weight)), bias.map(Input::new)]);
    if shape[0] == 0 {
        return node.zeros(&[1], DType::F32);
    }
    let (weight, is_transposed) = run!(engine, linear::prepare_weight(node.input(1).typed(), dtype));
    let (loss, gradients) = in_chunks(engine, &node, weight, is_transposed, targets, smoothing);
    node.finish_as(loss.into(), [false; 3], move |dy, pass| {
        let [input, weight, bias] = gradients.map(|gradient| Some(scaled(engine, gradient?, dy.clone())));
        pass.give_all([input, weight.map(|sum| if is_transposed { sum.transpose() } else { sum }), bias]);
    })
}

/// Each row's cross-entropy of `input · weight`, in f32. It is 0 where the target is negative.
///
/// Like [`linear_cross_entropy`], it holds only a few rows' logits at a time. Backward computes them again.
#[track_caller]
#[doc(alias("log_probabilities"))]
pub fn linear_cross_entropies(input: Tensor<2>, weight: Tensor<2>, targets: Tensor<1, Int>) -> Tensor<1> {
    const LAYER: &str = "linear_cross_entropies";
    let dtype = input.dtype();
    let shape = input.dims();
    let targets = targets.without_autodiff();
    check_joined(LAYER, &input, &weight, None, &targets);
    let Some(engine) = Choice::new(Family::Losses, LAYER, &input).multiplying().with_matrix(&weight).engine()
    else {
        return composed_rows(input.matmul(weight.cast(dtype)), targets, 0.0);
    };

    let node = Node::new([Some(Input::new(input)), Some(Input::new(weight))]);
    if shape[0] == 0 {
        return node.zeros(&[0], DType::F32);
    }
    let (weight, _) = run!(engine, linear::prepare_weight(node.input(1).typed(), dtype));
    let chunk = chunk_rows(engine, &weight);
    let chunks = node.input(0).typed::<2>().split(chunk, 0).into_iter().zip(targets.clone().split(chunk, 0));
    let losses = chunks.map(|(x, targets)| {
        run!(
            engine,
            cross_entropy::losses(run!(engine, linear::product(x, weight.clone(), None)), targets, 0.0)
        )
    });
    let losses = Tensor::cat(losses.collect(), 0);
    let [wants_input, wants_weight] = node.wanted();
    node.finish_as(losses.into(), [true; 2], move |dy, pass| {
        let (weight, is_transposed) = run!(engine, linear::prepare_weight(pass.take(1).typed(), dtype));
        let one = Tensor::<1>::ones([1], (&dy.device(), DType::F32));
        let factors = dy.reshape(&[shape[0], 1]).typed::<2>().split(chunk, 0);
        let chunks = pass.take(0).typed::<2>().split(chunk, 0).into_iter().zip(targets.split(chunk, 0));
        let mut input_rows = Vec::new();
        let mut weight_sum = None;
        for ((x, targets), factors) in chunks.zip(factors) {
            let logits = run!(engine, linear::product(x.clone(), weight.clone(), None));
            let (_, slopes) =
                run!(engine, cross_entropy::losses_and_gradient(logits, targets, 0.0, one.clone()));
            // A row's factor goes on its narrow side, and not on its logits.
            let weighted = |rows: Tensor<2>| (rows.cast(DType::F32) * factors.clone()).cast(dtype);
            if wants_input {
                let rows = run!(engine, linear::product(slopes.clone(), weight.clone().transpose(), None));
                input_rows.push(weighted(rows));
            }
            if wants_weight {
                let (left, right) = if is_transposed { (slopes, weighted(x)) } else { (weighted(x), slopes) };
                weight_sum = Some(run!(engine, linear::add_product(weight_sum, left.transpose(), right)));
            }
        }
        let weight_sum = weight_sum.map(|sum| if is_transposed { sum.transpose() } else { sum });
        pass.give_all([wants_input.then(|| Tensor::cat(input_rows, 0)), weight_sum]);
    })
}

#[track_caller]
fn check_joined(
    layer: &'static str,
    input: &Tensor<2>,
    weight: &Tensor<2>,
    bias: Option<&Tensor<1>>,
    targets: &Tensor<1, Int>,
) {
    let shape = input.dims();
    check_linear(layer, &shape, weight.dims(), bias);
    check_targets(layer, ("input", shape), targets);
    crate::inputs::note_targets(input, targets);
    let shapes = [("input", &shape[..]), ("weight", &weight.dims()[..])];
    require(!weight.dims().contains(&0), layer, shapes, "the weight must not be empty");
}

/// On the CPU the factor can be read, and is usually 1, which saves a pass over a weight's worth of memory.
fn scaled(engine: Engine, gradient: Tensor<2>, factor: AnyTensor) -> Tensor<2> {
    let gradient = gradient.cast(DType::F32);
    let factor = factor.reshape(&[1, 1]).typed::<2>();
    match engine {
        Engine::Cpu(_) => match factor.into_scalar::<f32>() {
            1.0 => gradient,
            factor => gradient * factor,
        },
        #[cfg(feature = "cube")]
        Engine::Cube(_) => gradient * factor,
    }
}

/// The rows in a chunk: enough to repay a pass over the weight, and more while their logits stay small.
fn chunk_rows(engine: Engine, weight: &Tensor<2>) -> usize {
    #[allow(clippy::match_single_binding, reason = "without CubeCL one arm is left")]
    let (logits, fewest) = match engine {
        #[cfg(feature = "cube")]
        Engine::Cube(_) if crate::nvidia::runtime(&weight.device()) != Some(cubecl::RuntimeId::Cpu) => {
            (1 << 25, 512)
        }
        _ => (1 << 21, 128),
    };
    (logits / weight.dims()[1]).max(fewest)
}

/// The loss, and as matrices the gradients that are wanted. The weight's is laid out as the weight is stored.
fn in_chunks(
    engine: Engine,
    node: &Node<3>,
    weight: Tensor<2>,
    is_transposed: bool,
    targets: Tensor<1, Int>,
    smoothing: f64,
) -> (Tensor<1>, [Option<Tensor<2>>; 3]) {
    let input = node.input(0).typed::<2>();
    let bias = node.optional(2).map(Input::typed::<1>);
    let rows = input.dims()[0];
    let chunk = chunk_rows(engine, &weight);
    let scale = count(Some(engine), &targets, DType::F32).recip();
    let [wants_input, wants_weight, wants_bias] = node.wanted();

    let mut losses = Vec::new();
    let mut input_rows = Vec::new();
    let mut weight_sum = None;
    let mut bias_sum = None;
    for start in (0..rows).step_by(chunk) {
        let len = chunk.min(rows - start);
        let x = input.clone().narrow(0, start, len);
        let targets = targets.clone().narrow(0, start, len);
        let logits = run!(engine, linear::product(x.clone(), weight.clone(), bias.clone()));
        if !(wants_input || wants_weight || wants_bias) {
            losses.push(run!(engine, cross_entropy::losses(logits, targets, smoothing)));
            continue;
        }
        let (loss, slopes) =
            run!(engine, cross_entropy::losses_and_gradient(logits, targets, smoothing, scale.clone()));
        losses.push(loss);
        if wants_input {
            input_rows.push(run!(engine, linear::product(slopes.clone(), weight.clone().transpose(), None)));
        }
        if wants_bias {
            let sum = slopes.clone().cast(DType::F32).sum_dim(0);
            bias_sum = bias_sum.into_iter().chain([sum]).reduce(Tensor::add);
        }
        if wants_weight {
            // A tied embedding's gradient is summed as the embedding is stored, and so needs no transposing.
            let (left, right) = if is_transposed { (slopes, x) } else { (x, slopes) };
            weight_sum = Some(run!(engine, linear::add_product(weight_sum, left.transpose(), right)));
        }
    }
    let gradients = [wants_input.then(|| Tensor::cat(input_rows, 0)), weight_sum, bias_sum];
    (sum(Some(engine), Tensor::cat(losses, 0)) * scale, gradients)
}

#[track_caller]
fn check_smoothing(layer: &str, smoothing: f64) {
    assert!(
        (0.0..=1.0).contains(&smoothing),
        "{layer}: the smoothing is {smoothing}, but must be from 0 to 1"
    );
}

#[track_caller]
fn check_targets(layer: &str, (name, shape): (&str, [usize; 2]), targets: &Tensor<1, Int>) {
    let fits = shape[0] == targets.dims()[0];
    require(fits, layer, [(name, &shape), ("targets", &targets.dims())], "each row needs one target");
}

/// The number of rows whose target is not negative, or 1 if there are none.
fn count(engine: Option<Engine>, targets: &Tensor<1, Int>, dtype: DType) -> Tensor<1> {
    match engine {
        #[cfg(feature = "cube")]
        Some(Engine::Cube(_)) => crate::cube::cross_entropy::count(targets.clone()),
        _ => sum(engine, targets.clone().greater_equal_elem(0).float().cast(dtype)).clamp_min(1.0),
    }
}

fn sum(engine: Option<Engine>, values: Tensor<1>) -> Tensor<1> {
    match engine {
        #[cfg(feature = "cube")]
        Some(Engine::Cube(_)) => crate::cube::cross_entropy::sum(values),
        // Flex's `sum` adds millions of values in an order that depends on its threads.
        Some(Engine::Cpu(_)) => values.sum_dim(0),
        None => values.sum(),
    }
}

fn composed(logits: Tensor<2>, targets: Tensor<1, Int>, smoothing: f64) -> Tensor<1> {
    let losses = composed_rows(logits, targets.clone(), smoothing);
    let count = count(None, &targets, losses.dtype());
    losses.sum() / count
}

fn composed_rows(logits: Tensor<2>, targets: Tensor<1, Int>, smoothing: f64) -> Tensor<1> {
    let dtype = if logits.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    let all = log_softmax(logits.cast(dtype), 1);
    let mut picked = all.clone().gather(1, targets.clone().clamp_min(0).unsqueeze_dim(1));
    if smoothing > 0.0 {
        picked = picked * (1.0 - smoothing) + all.mean_dim(1) * smoothing;
    }
    -picked.squeeze_dim::<1>(1).mask_fill(targets.lower_elem(0), 0.0)
}
