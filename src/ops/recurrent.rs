//! Recurrent layers. All steps' input products are one matrix product, and `Recurrence` takes the steps.

use std::ops::Range;

use super::activation::Activation;
use super::gather::reverse_steps;
use super::{Op, onnx};
use crate::error::{Decline, Result, bail, ensure};
use crate::ir::{Types, shape};
use crate::kernels::{Cell, GateFunction, Recurrence};
use crate::lowering::{Context, In, Lowering, Reader};
use crate::mlx::Array;

pub const OPS: &[Op] = &[onnx("RNN", 7..=22, rnn), onnx("GRU", 7..=22, gru), onnx("LSTM", 7..=22, lstm)];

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

impl GateFunction for Activation {
    fn of(&self, x: &Array) -> Result<Array> {
        Activation::of(*self, x)
    }

    fn code(&self) -> (u16, [f64; 2]) {
        match *self {
            Self::Sigmoid => (0, [0.0; 2]),
            Self::Tanh => (1, [0.0; 2]),
            Self::Relu => (2, [0.0; 2]),
            Self::Softsign => (3, [0.0; 2]),
            Self::Softplus => (4, [0.0; 2]),
            Self::LeakyRelu(alpha) => (5, [alpha, 0.0]),
            Self::ThresholdedRelu(alpha) => (6, [alpha, 0.0]),
            Self::Elu(alpha) => (7, [alpha, 0.0]),
            Self::Affine(alpha, beta) => (8, [alpha, beta]),
            Self::ScaledTanh(alpha, beta) => (9, [alpha, beta]),
            Self::HardSigmoid(alpha, beta) => (10, [alpha, beta]),
            other => unreachable!("a recurrent layer cannot name {other:?}"),
        }
    }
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
    fn run(&self, cx: &mut Context) -> Result<Vec<Array>> {
        shape::dims::<3>(&cx.shape(self.x), "X")?;
        let x = cx.array(self.x)?.widen()?.move_axis(self.batch_first.into(), 0)?;
        let lengths = self.lengths.map(|lengths| {
            shape::expect(&cx.shape(lengths), &x.shape()[1..2], "sequence_lens")?;
            cx.up_to(lengths, "sequence length", x.shape()[0])
        });
        let (lengths, count) = (lengths.transpose()?, self.directions.len());
        // Directions run together unless their activations differ.
        let (first, last) = self.activations.split_at(self.activations.len() / 2);
        let together = if count == 2 && first != last { 1 } else { count };
        let run = |first| self.run_directions(cx, first..first + together, &x, lengths.as_ref());
        let runs = (0..count).step_by(together).map(run).collect::<Result<Vec<_>>>()?;
        let output = |index: usize| {
            let direction_axis = usize::from(index == 0);
            let mut joined = Array::concat(
                &runs.iter().map(|run| run[index].clone()).collect::<Vec<_>>(),
                direction_axis,
            )?;
            // ONNX Runtime gives a sequence without steps final states of zero.
            match &lengths {
                _ if index == 0 => {}
                Some(lengths) => joined = joined.or_else(&lengths.gt(0)?.insert_axis(1)?, 0)?,
                None if x.shape()[0] == 0 => joined = Array::zeros(joined.shape(), joined.dtype())?,
                None => {}
            }
            if self.batch_first { joined.move_axis(direction_axis + 1, 0)? } else { joined }
                .cast(self.x.dtype)
        };
        (0..runs[0].len()).map(output).collect()
    }

    /// Returns every step's hidden state, then the final states.
    fn run_directions(
        &self,
        cx: &Context,
        chosen: Range<usize>,
        x: &Array,
        lengths: Option<&Array>,
    ) -> Result<Vec<Array>> {
        let ([steps, batch, features], hidden) = (shape::dims(x.shape(), "X")?, self.hidden);
        let (width, count) = (hidden * self.cell.gates(), chosen.len() as i64);
        // These directions' part of an input, which has them on that axis, or zeros if it is omitted.
        let part = |input: Option<In>, axis: usize, dims: &[i64], what: &str| {
            let Some(input) = cx.optional(input)? else {
                return Array::zeros(&[&[count], dims].concat(), x.dtype());
            };
            shape::expect(
                input.shape(),
                &[&dims[..axis], &[self.directions.len() as i64], &dims[axis..]].concat(),
                what,
            )?;
            input.move_axis(axis, 0)?.narrow(0, chosen.start as i64, count)?.widen()
        };
        let in_order = |x: Array, direction: usize| match (self.directions[direction], lengths) {
            (false, _) => Ok(x),
            (true, None) => x.flip(0),
            (true, Some(lengths)) => reverse_steps(&x, lengths),
        };
        let inputs =
            chosen.clone().map(|direction| in_order(x.clone(), direction)).collect::<Result<Vec<_>>>()?;
        let input_weights = part(Some(self.input_weights), 0, &[width, features], "W")?.transposed()?;
        let products =
            Array::stack(&inputs, 0)?.reshape(&[count, steps * batch, features])?.matmul(&input_weights)?;
        let state = |&input| part(input, self.batch_first.into(), &[batch, hidden], "an initial state");
        let per_direction = self.activations.len() / self.directions.len();
        let recurrence = Recurrence {
            cell: self.cell,
            functions: &self.activations[chosen.start * per_direction..][..per_direction],
            clip: self.clip,
            products: products.reshape(&[count, steps, batch, width])?,
            weights: part(Some(self.state_weights), 0, &[width, hidden], "R")?,
            bias: part(self.bias, 0, &[2 * width], "B")?,
            peepholes: self.peepholes.map(|it| part(Some(it), 0, &[3 * hidden], "P")).transpose()?,
            states: self.initial.iter().map(state).collect::<Result<_>>()?,
            lengths: lengths.cloned(),
        };
        let mut results = recurrence.run()?;
        let each = (0..)
            .zip(chosen.clone())
            .map(|(index, direction)| in_order(results[0].select(0, index)?, direction));
        results[0] = Array::stack(&each.collect::<Result<Vec<_>>>()?, 1)?;
        Ok(results)
    }
}
