//! The steps of an RNN, a GRU or an LSTM, whose inputs were already multiplied with their weights.

use super::{kernel, parameters, trust};
use crate::error::Result;
use crate::ir::DType::{F32, I32};
use crate::ir::shape;
use crate::mlx::{self, Array, Kernel, Launch, Setting, THREADS, Work};

static KERNEL: Kernel = kernel!("recurrence", ["recurrence.h"], strided: false);

/// One core reads all of a direction's weights on each step. Past this, a product on every core is quicker.
const MOST_WEIGHTS: i64 = 1 << 20;
/// macOS ends a kernel that runs for seconds, so a launch reads a direction's weights at most so often in all.
const MOST_READS: i64 = 1 << 32;
const LANES_FOR_A_UNIT: u64 = 8;
/// An M1 allows more only to a kernel with few registers.
const MOST_THREADS: i64 = 512;
/// The elements of a threadgroup's hidden states, which it holds three times.
const MOST_STATES: i64 = 2048;

#[derive(Clone, Copy)]
pub enum Cell {
    Plain,
    Gru { linear_before_reset: bool },
    Lstm { coupled_gates: bool },
}

impl Cell {
    pub fn gates(self) -> i64 {
        match self {
            Self::Plain => 1,
            Self::Gru { .. } => 3,
            Self::Lstm { .. } => 4,
        }
    }

    fn code(self) -> u16 {
        match self {
            Self::Plain => 0,
            Self::Gru { linear_before_reset } => 2 - u16::from(linear_before_reset),
            Self::Lstm { coupled_gates } => 3 + u16::from(coupled_gates),
        }
    }
}

pub trait GateFunction {
    fn of(&self, x: &Array) -> Result<Array>;
    /// Its case in `activate`, and its alpha and beta.
    fn code(&self) -> (u16, [f64; 2]);
}

/// Every array has an axis of directions first, all of which run forwards here.
pub struct Recurrence<'a, F> {
    pub cell: Cell,
    pub functions: &'a [F],
    pub clip: Option<f64>,
    /// `[directions, steps, batch, gates * hidden]`.
    pub products: Array,
    /// `[directions, gates * hidden, hidden]`.
    pub weights: Array,
    /// The inputs' biases, and then the state's.
    pub bias: Array,
    pub peepholes: Option<Array>,
    /// The hidden state, and for an LSTM the cell state.
    pub states: Vec<Array>,
    /// int32, for each sequence.
    pub lengths: Option<Array>,
}

impl<F: GateFunction> Recurrence<'_, F> {
    /// Each step's hidden state, which is 0 past a sequence's length, and then the last states.
    pub fn run(&self) -> Result<Vec<Array>> {
        let [_, steps, batch, width] = shape::dims(self.products.shape(), "X")?;
        let hidden = width / self.cell.gates();
        let rows = if batch > 4 { (MOST_STATES / hidden).clamp(1, 4) } else { 1 };
        let threads =
            ((hidden as u64 * LANES_FOR_A_UNIT).next_power_of_two() as i64).clamp(THREADS, MOST_THREADS);
        let kind = |index: usize| Setting::Int(self.functions.get(index).map_or(0, |it| it.code().0));
        let settings = &[
            ("CELL", Setting::Int(self.cell.code())),
            ("HIDDEN", Setting::Int(hidden as u16)),
            ("ROWS", Setting::Int(rows as u16)),
            ("GROUP", Setting::Int(threads as u16)),
            ("F", kind(0)),
            ("G", kind(1)),
            ("H", kind(2)),
            ("PEEPHOLES", Setting::Bool(self.peepholes.is_some())),
        ];
        let trial = || {
            let sample = self.sample(hidden, rows + 1)?;
            Ok(sample.launch(settings, rows, 2)?.into_iter().zip(sample.compose()?).collect())
        };
        // For one step, the composed form is a product on every core and one fused kernel.
        let applies =
            self.products.dtype() == F32 && steps > 1 && batch > 0 && width * hidden <= MOST_WEIGHTS;
        match applies && trust::allows(&KERNEL, settings, trial)? {
            true => self.launch(settings, rows, MOST_READS / (width * hidden).max(1 << 14)),
            false => self.compose(),
        }
    }

    fn sample(&self, hidden: i64, batch: i64) -> Result<Self> {
        let (width, sample) =
            (self.cell.gates() * hidden, |dims: &[i64], seed| trust::sample(dims, F32, seed));
        Ok(Self {
            products: sample(&[1, 3, batch, width], 0)?,
            weights: sample(&[1, width, hidden], 1)?.mul((hidden as f64).powf(-0.5))?,
            bias: sample(&[1, 2 * width], 2)?,
            peepholes: self.peepholes.as_ref().map(|_| sample(&[1, 3 * hidden], 3)).transpose()?,
            states: (4..)
                .take(self.states.len())
                .map(|seed| sample(&[1, batch, hidden], seed))
                .collect::<Result<_>>()?,
            lengths: Some(Array::vector(I32, (0..batch).map(|sequence| 3 - sequence % 2))?),
            ..*self
        })
    }

    fn launch(&self, settings: &[(&'static str, Setting)], rows: i64, most_steps: i64) -> Result<Vec<Array>> {
        let [directions, steps, batch, width] = shape::dims(self.products.shape(), "X")?;
        let mut numbers = [0.0, 0.0, 0.0, 0.0, 0.0, 0.0, self.clip.unwrap_or(f64::INFINITY)];
        numbers.chunks_mut(2).zip(self.functions).for_each(|(pair, it)| pair.copy_from_slice(&it.code().1));
        let lengths = self
            .lengths
            .clone()
            .map_or_else(|| Array::vector(I32, vec![steps; batch.max(8) as usize]), Ok)?;
        let weights = steps.saturating_mul(self.weights.size());
        mlx::count_work(Work {
            elements: 4 * self.products.size(),
            multiplications: weights.saturating_mul(batch),
            weights,
            turns: steps,
            weights_on_one_core: weights / directions,
        });
        let (mut outputs, mut states) = (Vec::new(), self.states.clone());
        for first in (0..steps).step_by(most_steps as usize) {
            let count = most_steps.min(steps - first);
            let [y, hidden, cell] = KERNEL.launch(&Launch {
                settings,
                inputs: &[
                    ("products", &self.products.narrow(1, first, count)?),
                    ("weights", &self.weights),
                    ("bias", &self.bias),
                    ("peepholes", self.peepholes.as_ref().unwrap_or(&self.bias)),
                    ("first_hidden", &states[0]),
                    ("first_cell", &states[states.len() - 1]),
                    ("lengths", &lengths),
                    ("sizes", &parameters(I32, &[count, batch, first])?),
                    ("numbers", &parameters(F32, &numbers)?),
                ],
                outputs: &[
                    ("y", &[directions, count, batch, width / self.cell.gates()], F32),
                    ("last_hidden", self.states[0].shape(), F32),
                    ("last_cell", self.states[0].shape(), F32),
                ],
                threadgroups: directions * shape::ceil_div(batch, rows),
            })?;
            outputs.push(y);
            states = [hidden, cell][..states.len()].to_vec();
        }
        Ok([vec![Array::concat(&outputs, 1)?], states].concat())
    }

    fn compose(&self) -> Result<Vec<Array>> {
        let [directions, steps, batch, width] = shape::dims(self.products.shape(), "X")?;
        let [input_bias, state_bias] = self.bias.insert_axis(1)?.chunks(2)?;
        let (inputs, weights) = (self.products.add(input_bias.insert_axis(1)?)?, self.weights.transposed()?);
        let peepholes = self.peepholes.as_ref().map(|it| it.insert_axis(1)?.chunks(2)).transpose()?;
        let hidden = width / self.cell.gates();
        let recur = |state: &Array, first: i64, count: i64| {
            let of_gates = |x: &Array| x.narrow(2, first * hidden, count * hidden);
            state.matmul(&of_gates(&weights)?)?.add(of_gates(&state_bias)?)
        };
        let mut outputs = vec![Array::zeros(&[directions, 0, batch, hidden], inputs.dtype())?];
        let mut states = self.states.clone();
        for step in 0..steps {
            let mut next = self.step(&inputs.select(1, step)?, &states, peepholes.as_ref(), recur)?;
            let mut output = next[0].clone();
            if let Some(lengths) = &self.lengths {
                let running = lengths.gt(step)?.insert_axis(1)?;
                output = output.or_else(&running, 0)?;
                next = next
                    .iter()
                    .zip(&states)
                    .map(|(new, old)| new.or_else(&running, old))
                    .collect::<Result<_>>()?;
            }
            outputs.push(output.insert_axis(1)?);
            states = next;
        }
        Ok([vec![Array::concat(&outputs, 1)?], states].concat())
    }

    /// `recur` gives a state's share of a count of gates from a first one, with its bias.
    fn step(
        &self,
        input: &Array,
        states: &[Array],
        peepholes: Option<&[Array; 3]>,
        recur: impl Fn(&Array, i64, i64) -> Result<Array>,
    ) -> Result<Vec<Array>> {
        let gate = |function: usize, x: Array| {
            self.functions[function].of(&self.clip.map_or(Ok(x.clone()), |clip| x.clamp(-clip, clip))?)
        };
        let hidden = &states[0];
        match self.cell {
            Cell::Plain => Ok(vec![gate(0, input.add(recur(hidden, 0, 1)?)?)?]),
            Cell::Gru { linear_before_reset } => {
                let ([update, reset, candidate], width) = (input.chunks(2)?, hidden.shape()[2]);
                let recurred = recur(hidden, 0, if linear_before_reset { 3 } else { 2 })?;
                let share = |gate: i64| recurred.narrow(2, gate * width, width);
                let (update, reset) = (gate(0, update.add(share(0)?)?)?, gate(0, reset.add(share(1)?)?)?);
                let remembered = if linear_before_reset {
                    reset.mul(share(2)?)?
                } else {
                    recur(&reset.mul(hidden)?, 2, 1)?
                };
                let candidate = gate(1, candidate.add(remembered)?)?;
                Ok(vec![hidden.sub(&candidate)?.mul(update)?.add(candidate)?])
            }
            Cell::Lstm { coupled_gates } => {
                let [admit, emit, forget, candidate] = input.add(recur(hidden, 0, 4)?)?.chunks(2)?;
                let peeping = |input: Array, peephole: usize, cell: &Array| match peepholes {
                    Some(peepholes) => gate(0, input.add(cell.mul(&peepholes[peephole])?)?),
                    None => gate(0, input),
                };
                let admit = peeping(admit, 0, &states[1])?;
                let forget =
                    if coupled_gates { admit.neg()?.add(1)? } else { peeping(forget, 2, &states[1])? };
                let cell = states[1].mul(forget)?.add(admit.mul(gate(1, candidate)?)?)?;
                Ok(vec![peeping(emit, 1, &cell)?.mul(self.functions[2].of(&cell)?)?, cell])
            }
        }
    }
}
