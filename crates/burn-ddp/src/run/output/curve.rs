//! A metric over any number of steps, in bounded memory.

const MOST_POINTS: usize = 600;

/// The means of stretches of equally many values.
#[derive(Default)]
pub(super) struct Curve {
    /// The sums of each stretch's steps and values, and their number.
    stretches: Vec<[f64; 3]>,
    /// How often the stretches have doubled.
    doublings: u32,
}

impl Curve {
    /// A value past an f32's range cannot be drawn, and is left out.
    pub(super) fn add(&mut self, step: u64, value: f64) {
        if !(value as f32).is_finite() {
            return;
        }
        let sum = |a: [f64; 3], b: [f64; 3]| std::array::from_fn(|at| a[at] + b[at]);
        let point = [step as f64, value, 1.0];
        let full = (1u64 << self.doublings) as f64;
        if let Some(last) = self.stretches.last_mut().filter(|last| last[2] < full) {
            *last = sum(*last, point);
            return;
        }
        if self.stretches.len() == MOST_POINTS {
            self.stretches = self.stretches.chunks(2).map(|pair| sum(pair[0], pair[1])).collect();
            self.doublings += 1;
        }
        self.stretches.push(point);
    }

    pub(super) fn points(&self) -> Vec<(f64, f64)> {
        self.stretches.iter().map(|[steps, values, count]| (steps / count, values / count)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_line_stays_on_that_line_in_few_points() {
        let mut curve = Curve::default();
        (1..=100_001).for_each(|step| curve.add(step, 3.0 * step as f64));
        curve.add(100_002, f64::MAX);
        let points = curve.points();
        assert!(
            (MOST_POINTS / 2..=MOST_POINTS).contains(&points.len()) && points[points.len() - 1].0 > 99_800.0
        );
        assert!(points.iter().all(|(step, value)| (value - 3.0 * step).abs() < 1e-6));
    }
}
