//! A batch's keys and values, which stay on the device. Each buffer has spare rows, into which steps write.

use std::collections::BTreeMap;
use std::sync::Mutex;

use serde::Deserialize;

use crate::error::{Result, ensure};
use crate::ir::{DType, Tensor, shape};
use crate::lowering::{CallerCache, Growth, Value};
use crate::memory::lock;
use crate::mlx::Array;

const ROWS_AXIS: usize = 2;

/// One of the model's caches, `[sequences, heads, rows, width]`.
pub struct Layout {
    pub input: usize,
    pub output: usize,
    pub form: Form,
    /// Its step appends through `CallerCaches`, to keys and values at once.
    pub is_paired: bool,
}

#[derive(Clone, Copy, Deserialize)]
pub struct Form {
    #[serde(deserialize_with = "crate::requests::objects::dtype")]
    dtype: DType,
    heads: i64,
    width: i64,
    /// Otherwise the first step makes it, as for cross-attention.
    grows: bool,
}

/// The size of a step.
#[derive(Deserialize)]
pub struct Extent {
    /// For each sequence, the rows that it has before the step.
    pub held: Vec<i64>,
    added: i64,
}

impl Extent {
    pub fn longest(&self) -> i64 {
        self.held.iter().copied().max().unwrap_or(0)
    }
}

/// Rows of one sequence that move to another batch.
#[derive(Clone, Copy, Deserialize)]
pub struct Move {
    pub sequence: i64,
    /// How many sequences its batch has.
    sequences: i64,
    from: i64,
    to: i64,
    count: i64,
}

/// By the input of the past, which for a pair is that of the keys.
#[derive(Default)]
pub struct Caches(Mutex<BTreeMap<usize, Array>>);

/// Growing by a share keeps the copying for each token the same at any length.
fn capacity_for(rows: i64) -> i64 {
    const STEP: i64 = 256;
    (rows * 5 / 4 / STEP + 1) * STEP
}

/// With at least one row after the first `rows`.
fn with_room(buffer: Array, rows: i64) -> Result<Array> {
    match buffer.shape()[ROWS_AXIS] {
        capacity if capacity > rows => Ok(buffer),
        capacity => buffer.pad_axis(ROWS_AXIS, (0, capacity_for(rows) - capacity), 0),
    }
}

impl Caches {
    /// With the same buffers.
    pub fn share(&self) -> Self {
        Self(lock(&self.0).clone().into())
    }

    pub fn arrays(&self) -> Vec<Array> {
        lock(&self.0).values().cloned().collect()
    }

    /// In the order of the model's inputs, which is that of its layers.
    pub fn growing(&self, layouts: &[Layout]) -> Vec<Array> {
        let buffers = lock(&self.0);
        layouts.iter().filter(|it| it.form.grows).filter_map(|it| buffers.get(&it.input).cloned()).collect()
    }

    fn take(&self, input: usize) -> Option<Array> {
        lock(&self.0).remove(&input)
    }

    fn put(&self, input: usize, buffer: Array) {
        lock(&self.0).insert(input, buffer);
    }

    /// A step's input. The step becomes the only holder of a buffer that it writes, or MLX would copy it.
    pub fn past(&self, layout: &Layout, extent: &Extent) -> Result<Value> {
        let Layout { input, form: Form { dtype, heads, width, grows }, is_paired, .. } = *layout;
        let shape = vec![extent.held.len() as i64, heads, extent.longest(), width];
        if is_paired {
            return Ok(Value::Caller(CallerCache { input, dtype, shape, makes_room: true }.into()));
        }
        Ok(match self.take(input).filter(|_| extent.longest() > 0) {
            None => Tensor::new(dtype, shape, [].into())?.into(),
            Some(buffer) if grows => {
                with_room(buffer, extent.longest() + extent.added)?.front(ROWS_AXIS, extent.longest())?.into()
            }
            Some(fixed) => {
                self.put(input, fixed.clone());
                fixed.into()
            }
        })
    }

    /// Takes a step's output.
    pub fn keep(&self, layout: &Layout, extent: &Extent, present: &Value, name: &str) -> Result<()> {
        let Form { heads, width, grows, .. } = layout.form;
        if grows {
            let expected = [extent.held.len() as i64, heads, extent.longest() + extent.added, width];
            shape::expect(&present.shape(), &expected, &format!("the output \"{name}\""))?;
        }
        match (layout.is_paired, grows) {
            (false, true) => {
                let (present, rows) = (present.to_array()?, extent.longest() + extent.added);
                self.put(layout.input, present.behind_front().map_or_else(|| with_room(present, rows), Ok)?)
            }
            (false, false) if extent.longest() == 0 => {
                self.put(layout.input, present.to_array()?.contiguous()?)
            }
            _ => {}
        }
        Ok(())
    }

    /// A batch of the moved rows, with zeros around them: attention's weight of 0 would not hide a stale NaN.
    pub fn joined(sources: &[(Self, Move)]) -> Result<Self> {
        let end = sources.iter().map(|(_, it)| it.to + it.count).max().unwrap_or(0);
        let inputs: Vec<_> =
            sources.iter().take(1).flat_map(|it| lock(&it.0.0).clone().into_keys()).collect();
        let joined = Self::default();
        for input in inputs {
            let mut parts = Vec::new();
            for &(ref caches, Move { sequence, sequences, from, to, count }) in sources {
                let buffer = lock(&caches.0)[&input].clone();
                ensure!(
                    (0..sequences).contains(&sequence),
                    "there is no sequence {sequence} among {sequences}"
                );
                for (side, first) in (0..buffer.shape()[0]).step_by(sequences as usize).enumerate() {
                    let rows = buffer.narrow(0, first + sequence, 1)?.narrow(ROWS_AXIS, from, count)?;
                    parts.push((side, rows.pad_axis(ROWS_AXIS, (to, capacity_for(end) - to - count), 0)?));
                }
            }
            parts.sort_by_key(|part| part.0);
            joined.put(input, Array::concat(&parts.into_iter().map(|it| it.1).collect::<Vec<_>>(), 0)?);
        }
        Ok(joined)
    }

    /// As `CallerCaches::extend`.
    pub fn extend(&self, keys: &CallerCache, new: &Array, growth: &Growth) -> Result<Array> {
        let Some(buffer) = self.take(keys.input).filter(|_| growth.most_held() > 0) else {
            self.put(keys.input, with_room(new.clone(), growth.added)?);
            return Ok(new.clone());
        };
        let buffer = growth.append(with_room(buffer, growth.end())?, new)?;
        self.put(keys.input, buffer.clone());
        Ok(buffer)
    }
}
