//! Recurrent layers. All steps' input products are one matrix product, and the rest is unrolled.

use super::activation::Activation;
use super::gather::reverse_steps;
use super::{Op, onnx};
use crate::error::{Decline, Result, bail, ensure};
use crate::ir::{Types, shape};
use crate::lowering::{Context, In, Lowering, Reader};
use crate::mlx::Array;

pub const OPS: &[Op] = &[onnx("RNN", 7..=22, rnn), onnx("GRU", 7..=22, gru), onnx("LSTM", 7..=22, lstm)];

#[derive(Clone, Copy)]
enum Cell {
    Plain,
    Gru { linear_before_reset: bool },
    Lstm { coupled_gates: bool },
}

struct Layer {
    cell: Cell,
    x: In,
    input_weights: In,
    state_weights: In,
    bias: Option<In>,
    lengths: Option<In>,
    /// The hidden state, and for an LSTM the cell state.
    initial: Vec<Option<In>>,
    peepholes: Option<In>,
    /// For each direction, whether it runs backwards.
    directions: &'static [bool],
    activations: Vec<Activation>,
    clip: Option<f64>,
    batch_first: bool,
    hidden: i64,
}

/// One direction's parameters, widened.
struct Direction<'a> {
    /// `[hidden, gates * hidden]`.
    state_weights: Array,
    state_bias: Array,
    peepholes: Option<[Array; 3]>,
    activations: &'a [Activation],
    clip: Option<f64>,
}

fn rnn(node: &mut Reader) -> Result<Lowering, Decline> {
    layer(node, Cell::Plain, &["Tanh"])
}

fn gru(node: &mut Reader) -> Result<Lowering, Decline> {
    let linear_before_reset = node.attr_or("linear_before_reset", 0i64)? != 0;
    layer(node, Cell::Gru { linear_before_reset }, &["Sigmoid", "Tanh"])
}

fn lstm(node: &mut Reader) -> Result<Lowering, Decline> {
    let coupled_gates = node.attr_or("input_forget", false)?;
    layer(node, Cell::Lstm { coupled_gates }, &["Sigmoid", "Tanh", "Tanh"])
}

fn read_activations(
    node: &mut Reader,
    defaults: &[&str],
    directions: usize,
) -> Result<Vec<Activation>, Decline> {
    let names: Vec<String> =
        node.attr_or("activations", defaults.repeat(directions).into_iter().map(String::from).collect())?;
    ensure!(
        names.len() >= defaults.len() * directions,
        "activations is {names:?}, expected {} names",
        defaults.len() * directions
    );
    let mut alphas = node.attr_or("activation_alpha", Vec::<f64>::new())?.into_iter();
    let mut betas = node.attr_or("activation_beta", Vec::<f64>::new())?.into_iter();
    // The standard and ONNX Runtime disagree on the defaults, so a parameter must be given.
    let next = |values: &mut std::vec::IntoIter<f64>, name: &str| {
        values.next().ok_or_else(|| Decline(format!("the activation {name} needs its parameters")))
    };
    let activation = |name: &String| {
        Ok(match name.to_ascii_lowercase().as_str() {
            "relu" => Activation::Relu,
            "tanh" => Activation::Tanh,
            "sigmoid" => Activation::Sigmoid,
            "softsign" => Activation::Softsign,
            "softplus" => Activation::Softplus,
            "leakyrelu" => Activation::LeakyRelu(next(&mut alphas, name)?),
            "thresholdedrelu" => Activation::ThresholdedRelu(next(&mut alphas, name)?),
            "elu" => Activation::Elu(next(&mut alphas, name)?),
            "affine" => Activation::Affine(next(&mut alphas, name)?, next(&mut betas, name)?),
            "scaledtanh" => Activation::ScaledTanh(next(&mut alphas, name)?, next(&mut betas, name)?),
            "hardsigmoid" => Activation::HardSigmoid(next(&mut alphas, name)?, next(&mut betas, name)?),
            _ => bail!("the activation \"{name}\" is not one of the standard's"),
        })
    };
    names[..defaults.len() * directions].iter().map(activation).collect()
}

fn layer(node: &mut Reader, cell: Cell, default_activations: &[&str]) -> Result<Lowering, Decline> {
    let directions = node.choice::<&[bool]>(
        "direction",
        &[("forward", &[false]), ("reverse", &[true]), ("bidirectional", &[false, true])],
    )?;
    let (x, states) = (node.input(0, Types::FLOAT)?, if matches!(cell, Cell::Lstm { .. }) { 2 } else { 1 });
    let layer = Layer {
        cell,
        x,
        input_weights: node.input_like(1, x)?,
        state_weights: node.input_like(2, x)?,
        bias: node.optional_like(3, x)?,
        lengths: node.optional_input(4, Types::INDEX)?,
        initial: (5..5 + states).map(|index| node.optional_like(index, x)).collect::<Result<_, _>>()?,
        peepholes: node.optional_like(7, x)?,
        directions,
        activations: read_activations(node, default_activations, directions.len())?,
        clip: node.attr("clip")?,
        batch_first: node.attr_or("layout", false)?,
        hidden: node.positive("hidden_size")?,
    };
    node.makes_outputs(1 + states);
    Ok(Lowering::many(move |cx| layer.run(cx)).heavy())
}

impl Layer {
    /// An input with one part for each direction, as that direction's part, or zeros if it is omitted.
    fn part(
        &self,
        cx: &Context,
        input: Option<In>,
        direction: usize,
        dims: &[i64],
        what: &str,
    ) -> Result<Array> {
        let Some(input) = cx.optional(input)? else { return Array::zeros(dims, self.x.dtype.widened()) };
        shape::expect(input.shape(), &[&[self.directions.len() as i64], dims].concat(), what)?;
        input.select(0, direction as i64)?.widen()
    }

    fn initial_state(&self, cx: &Context, input: Option<In>, direction: usize, batch: i64) -> Result<Array> {
        match cx.optional(input.filter(|_| self.batch_first))? {
            None => self.part(cx, input, direction, &[batch, self.hidden], "an initial state"),
            Some(state) => {
                shape::expect(
                    state.shape(),
                    &[batch, self.directions.len() as i64, self.hidden],
                    "an initial state",
                )?;
                state.select(1, direction as i64)?.widen()
            }
        }
    }

    fn run(&self, cx: &mut Context) -> Result<Vec<Array>> {
        shape::dims::<3>(&cx.shape(self.x), "X")?;
        let x = cx.array(self.x)?.widen()?.move_axis(self.batch_first.into(), 0)?;
        let lengths = self.lengths.map(|lengths| {
            shape::expect(&cx.shape(lengths), &x.shape()[1..2], "sequence_lens")?;
            cx.up_to(lengths, "sequence length", x.shape()[0])
        });
        let lengths = lengths.transpose()?;
        let runs = (0..self.directions.len())
            .map(|direction| self.run_direction(cx, direction, &x, lengths.as_ref()))
            .collect::<Result<Vec<_>>>()?;
        let output = |index: usize| {
            let direction_axis = usize::from(index == 0);
            let stacked =
                Array::stack(&runs.iter().map(|run| run[index].clone()).collect::<Vec<_>>(), direction_axis)?;
            if self.batch_first { stacked.move_axis(direction_axis + 1, 0)? } else { stacked }
                .cast(self.x.dtype)
        };
        (0..runs[0].len()).map(output).collect()
    }

    /// Returns every step's hidden state, then the final states.
    fn run_direction(
        &self,
        cx: &Context,
        index: usize,
        x: &Array,
        lengths: Option<&Array>,
    ) -> Result<Vec<Array>> {
        let ([steps, batch, features], hidden) = (shape::dims(x.shape(), "X")?, self.hidden);
        let width = hidden * self.cell.gates();
        let [input_bias, state_bias] = self.part(cx, self.bias, index, &[2 * width], "B")?.chunks(0)?;
        let per_direction = self.activations.len() / self.directions.len();
        let direction = Direction {
            state_weights: self
                .part(cx, Some(self.state_weights), index, &[width, hidden], "R")?
                .transposed()?,
            peepholes: self
                .peepholes
                .map(|it| self.part(cx, Some(it), index, &[3 * hidden], "P")?.chunks(0))
                .transpose()?,
            activations: &self.activations[index * per_direction..][..per_direction],
            clip: self.clip,
            state_bias,
        };
        let in_order = |x: &Array| match (self.directions[index], lengths) {
            (false, _) => Ok(x.clone()),
            (true, None) => x.flip(0),
            (true, Some(lengths)) => reverse_steps(x, lengths),
        };
        let input_weights = self.part(cx, Some(self.input_weights), index, &[width, features], "W")?;
        let inputs = in_order(x)?.matmul_add(&input_weights.transposed()?, &input_bias)?;

        let mut states = self
            .initial
            .iter()
            .map(|&it| self.initial_state(cx, it, index, batch))
            .collect::<Result<Vec<_>>>()?;
        let mut outputs = vec![Array::zeros(&[0, batch, hidden], x.dtype())?];
        let running =
            |step: i64| lengths.map_or(Ok(None), |lengths| lengths.gt(step)?.insert_axis(1).map(Some));
        for step in 0..steps {
            let mut next = self.cell.step(&direction, &inputs.select(0, step)?, &states)?;
            let mut output = next[0].clone();
            if let Some(running) = running(step)? {
                output = output.or_else(&running, 0)?;
                next = next
                    .iter()
                    .zip(&states)
                    .map(|(new, old)| new.or_else(&running, old))
                    .collect::<Result<_>>()?;
            }
            outputs.push(output.insert_axis(0)?);
            states = next;
        }
        // ONNX Runtime gives a sequence without steps final states of zero.
        let started = running(0)?.map_or(Array::scalar(steps > 0, crate::ir::DType::Bool), Ok)?;
        let finals = states.iter().map(|state| {
            if lengths.is_none() && steps > 0 { Ok(state.clone()) } else { state.or_else(&started, 0) }
        });
        std::iter::once(in_order(&Array::concat(&outputs, 0)?)).chain(finals).collect()
    }
}

impl Direction<'_> {
    fn gate(&self, activation: usize, input: Array) -> Result<Array> {
        self.activations[activation]
            .of(&self.clip.map_or(Ok(input.clone()), |clip| input.clamp(-clip, clip))?)
    }

    /// The state's share of `count` gates from `first`, with its bias.
    fn recur(&self, state: &Array, first: i64, count: i64) -> Result<Array> {
        let hidden = state.shape()[1];
        state.matmul_add(
            &self.state_weights.narrow(1, first * hidden, count * hidden)?,
            &self.state_bias.narrow(0, first * hidden, count * hidden)?,
        )
    }
}

impl Cell {
    fn gates(self) -> i64 {
        match self {
            Self::Plain => 1,
            Self::Gru { .. } => 3,
            Self::Lstm { .. } => 4,
        }
    }

    fn step(self, direction: &Direction, input: &Array, states: &[Array]) -> Result<Vec<Array>> {
        let hidden = &states[0];
        match self {
            Self::Plain => Ok(vec![direction.gate(0, input.add(direction.recur(hidden, 0, 1)?)?)?]),
            Self::Gru { linear_before_reset } => {
                let ([update, reset, candidate], width) = (input.chunks(1)?, hidden.shape()[1]);
                let recurred = direction.recur(hidden, 0, if linear_before_reset { 3 } else { 2 })?;
                let share = |gate: i64| recurred.narrow(1, gate * width, width);
                let (update, reset) =
                    (direction.gate(0, update.add(share(0)?)?)?, direction.gate(0, reset.add(share(1)?)?)?);
                let remembered = if linear_before_reset {
                    reset.mul(share(2)?)?
                } else {
                    direction.recur(&reset.mul(hidden)?, 2, 1)?
                };
                let candidate = direction.gate(1, candidate.add(remembered)?)?;
                Ok(vec![hidden.sub(&candidate)?.mul(update)?.add(candidate)?])
            }
            Self::Lstm { coupled_gates } => {
                let [admit, emit, forget, candidate] =
                    input.add(direction.recur(hidden, 0, 4)?)?.chunks(1)?;
                let gate = |input: Array, peephole: usize, cell: &Array| match &direction.peepholes {
                    Some(peepholes) => direction.gate(0, input.add(cell.mul(&peepholes[peephole])?)?),
                    None => direction.gate(0, input),
                };
                let admit = gate(admit, 0, &states[1])?;
                let forget = if coupled_gates { admit.neg()?.add(1)? } else { gate(forget, 2, &states[1])? };
                let cell = states[1].mul(forget)?.add(admit.mul(direction.gate(1, candidate)?)?)?;
                Ok(vec![gate(emit, 1, &cell)?.mul(direction.activations[2].of(&cell)?)?, cell])
            }
        }
    }
}
