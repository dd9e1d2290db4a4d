//! Which input positions make each output position of a resized axis, and with what weights.
//!
//! This is in float32, in the standard's order of operations, so that ties round as on the CPU provider.

use crate::error::{Result, ensure};

const LARGEST_TABLE: i64 = 1 << 26;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Coordinates {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    AlignCorners,
    Asymmetric,
    PixelCentre,
    Crop,
}

#[derive(Clone, Copy)]
pub enum Rounding {
    HalfDown,
    HalfUp,
    Down,
    Up,
    /// Before opset 11: down when enlarging, up when shrinking.
    TowardsSource,
}

#[derive(Clone, Copy)]
pub enum Filter {
    Nearest(Rounding),
    Linear,
    Cubic(f32),
}

#[derive(Clone, Copy)]
pub struct Method {
    pub filter: Filter,
    pub coordinates: Coordinates,
    pub antialias: bool,
    pub exclude_outside: bool,
}

#[derive(Clone, Copy)]
pub struct Stretch {
    pub input: i64,
    pub output: i64,
    pub scale: f32,
    /// The part of the input to use when cropping, as fractions.
    pub region: (f32, f32),
}

/// `width` entries for each output position. Nearest neighbours have no weights.
pub struct Table {
    pub width: i64,
    pub sources: Vec<i64>,
    pub weights: Vec<f32>,
}

impl Filter {
    fn weight(self, distance: f32) -> f32 {
        match self {
            Self::Cubic(a) if distance <= 1.0 => {
                ((a + 2.0) * distance - (a + 3.0)) * distance * distance + 1.0
            }
            Self::Cubic(a) if distance < 2.0 => {
                ((a * distance - 5.0 * a) * distance + 8.0 * a) * distance - 4.0 * a
            }
            _ => (1.0 - distance).max(0.0),
        }
    }
}

impl Method {
    /// The position in the input that an output position shows.
    pub fn source(&self, stretch: &Stretch, position: i64) -> f32 {
        let (x, input, output, scale) =
            (position as f32, stretch.input as f32, stretch.output as f32, stretch.scale);
        let (start, end) = stretch.region;
        match self.coordinates {
            Coordinates::PytorchHalfPixel | Coordinates::AlignCorners if stretch.output == 1 => 0.0,
            Coordinates::HalfPixel | Coordinates::PytorchHalfPixel => (x + 0.5) / scale - 0.5,
            Coordinates::HalfPixelSymmetric => {
                // The CPU provider finishes this one in float64.
                let shift = input / 2.0 * (1.0 - output / (scale * input));
                (f64::from(shift) + (f64::from(x) + 0.5) / f64::from(scale) - 0.5) as f32
            }
            Coordinates::AlignCorners => x * (input - 1.0) / (output - 1.0),
            Coordinates::Asymmetric => x / scale,
            Coordinates::PixelCentre => (x + 0.5) / scale,
            Coordinates::Crop if stretch.output == 1 => 0.5 * (start + end) * (input - 1.0),
            Coordinates::Crop => start * (input - 1.0) + x * (end - start) * (input - 1.0) / (output - 1.0),
        }
    }

    pub fn taps(&self, stretch: &Stretch) -> Result<Table> {
        let spread = if self.antialias { stretch.scale.recip().max(1.0) } else { 1.0 };
        let radius = (spread * if matches!(self.filter, Filter::Cubic(_)) { 2.0 } else { 1.0 }).ceil() as i64;
        let width = if matches!(self.filter, Filter::Nearest(_)) { 1 } else { radius.saturating_mul(2) };
        ensure!(
            width.saturating_mul(stretch.output) <= LARGEST_TABLE,
            "resizing an axis from {} to {} needs too many taps",
            stretch.input,
            stretch.output
        );
        let (mut table, last) =
            (Table { width, sources: Vec::new(), weights: Vec::new() }, stretch.input - 1);
        for source in (0..stretch.output).map(|position| self.source(stretch, position)) {
            if let Filter::Nearest(rounding) = self.filter {
                table.sources.push((nearest(source, rounding, stretch.scale) as i64).clamp(0, last));
                continue;
            }
            let first = (source.floor() as i64).clamp(-width, last + width) - radius + 1;
            let counts = |tap: i64| !self.exclude_outside || (0..=last).contains(&tap);
            let weight = |tap: i64| {
                if counts(tap) { self.filter.weight((tap as f32 - source).abs() / spread) } else { 0.0 }
            };
            let total: f32 = (first..first + width).map(weight).sum();
            table.weights.extend(
                (first..first + width).map(|tap| if total == 0.0 { 0.0 } else { weight(tap) / total }),
            );
            table.sources.extend((first..first + width).map(|tap| tap.clamp(0, last)));
        }
        Ok(table)
    }
}

fn nearest(source: f32, rounding: Rounding, scale: f32) -> f32 {
    // ONNX Runtime takes anything this near a half for one.
    let is_tie = (source - source.floor() - 0.5).abs() <= 1e-6;
    match rounding {
        Rounding::HalfDown if is_tie => source.floor(),
        Rounding::HalfUp if is_tie => source.ceil(),
        Rounding::HalfDown | Rounding::HalfUp => source.round(),
        Rounding::TowardsSource if scale < 1.0 => source.ceil(),
        Rounding::Down | Rounding::TowardsSource => source.floor(),
        Rounding::Up => source.ceil(),
    }
}
