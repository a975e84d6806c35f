//! Sorted samples of one measurement.

#[derive(Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn push(&mut self, value: f64) {
        self.0.insert(self.0.partition_point(|sample| *sample < value), value);
    }

    pub fn get_quantile(&self, fraction: f64) -> f64 {
        self.0[((self.0.len() - 1) as f64 * fraction).round() as usize]
    }

    pub fn get_median(&self) -> f64 {
        self.get_quantile(0.5)
    }
}
