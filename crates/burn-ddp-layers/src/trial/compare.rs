//! Whether a kernel's results differ from the reference's by more than rounding.

use burn::tensor::DType;

/// One tensor that a case has computed.
pub(super) struct Computed {
    pub(super) name: String,
    /// The elements in a row.
    pub(super) width: usize,
    pub(super) values: Vec<f32>,
}

/// The errors that rounding can explain, as shares.
struct Bounds {
    /// Of one element's size, plus the typical size in its row or in the tensor.
    element: f64,
    /// Of the tensor's norm.
    norm: f64,
    /// Of the factor that fits the tensor best. Rounding goes both ways, and so hardly changes it.
    scale: f64,
}

impl Bounds {
    /// TF32 leaves each factor within 2^-11, and bf16 each value within 2^-9. Several roundings lie in a row, and the
    /// worst of a million elements is five deviations off.
    fn of(dtype: DType) -> Self {
        let [element, norm, scale] = if dtype == DType::F32 { [-7, -8, -8] } else { [-4, -5, -6] };
        Self { element: 2f64.powi(element), norm: 2f64.powi(norm), scale: 2f64.powi(scale) }
    }
}

/// The error describes the first difference.
pub(super) fn all(results: &[Computed], expected: &[Computed], dtype: DType) -> Result<(), String> {
    if let Some(missing) =
        expected.iter().find(|wanted| results.iter().all(|result| result.name != wanted.name))
    {
        return Err(format!("{} is missing", missing.name));
    }
    if results.len() != expected.len() {
        return Err(format!("there are {} results and not {}", results.len(), expected.len()));
    }
    results.iter().zip(expected).try_for_each(|(result, expected)| {
        one(&result.values, expected, &Bounds::of(dtype))
            .map_err(|difference| format!("{} {difference}", result.name))
    })
}

fn dot(first: &[f32], second: &[f32]) -> f64 {
    first.iter().zip(second).map(|(first, second)| f64::from(*first) * f64::from(*second)).sum()
}

fn typical_size(values: &[f32]) -> f64 {
    (dot(values, values) / values.len() as f64).sqrt()
}

fn one(
    values: &[f32],
    Computed { values: expected, width, .. }: &Computed,
    bounds: &Bounds,
) -> Result<(), String> {
    let in_tensor = typical_size(expected);
    let mut squared_error = 0.0;
    for (row, (values, expected)) in values.chunks(*width).zip(expected.chunks(*width)).enumerate() {
        let typical = typical_size(expected).max(in_tensor);
        for (column, (value, expected)) in values.iter().zip(expected).enumerate() {
            let error = f64::from(value - expected).abs();
            if error.is_nan() || error > bounds.element * (f64::from(expected.abs()) + typical) {
                return Err(format!("has {value:.3e} and not {expected:.3e} in row {row}, column {column}"));
            }
            squared_error += error * error;
        }
    }
    let squared_norm = dot(expected, expected);
    let scale = dot(values, expected) / squared_norm;
    if (scale - 1.0).abs() > bounds.scale {
        return Err(format!("is {scale:.3} times what it should be"));
    }
    let error = (squared_error / squared_norm).sqrt();
    if error > bounds.norm {
        return Err(format!("is off by {error:.1e} of its norm"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;

    /// 2,048 rows of 64 values, each changed by `change` and then rounded to bf16.
    fn judged(change: impl Fn(usize, f32) -> f32) -> Result<(), String> {
        let computed = |values: Vec<f32>| [Computed { name: "the output".into(), width: 64, values }];
        let expected = Vec::from_iter((0..2048 * 64).map(|at| (at as f32 * 0.37).sin()));
        let changed =
            expected.iter().enumerate().map(|(at, value)| bf16::from_f32(change(at / 64, *value)).to_f32());
        all(&computed(changed.collect()), &computed(expected), DType::BF16)
    }

    #[test]
    fn rounding_passes_but_not_a_wrong_scale_a_zeroed_row_or_a_nan() {
        assert_eq!(judged(|_, value| value), Ok(()));
        assert_eq!(
            judged(|_, value| value * 1.03),
            Err("the output is 1.030 times what it should be".into())
        );
        for instead in [0.0, f32::NAN] {
            let difference = judged(|row, value| if row == 1500 { instead } else { value }).unwrap_err();
            assert!(difference.contains("in row 1500"), "{difference}");
        }
    }

    #[test]
    fn a_missing_last_gradient_is_named() {
        let named = |name: &str| Computed { name: name.into(), width: 1, values: vec![1.0] };
        let difference = all(&[named("the output")], &[named("the output"), named("gradient 0")], DType::F32);
        assert_eq!(difference, Err("gradient 0 is missing".into()));
    }
}
