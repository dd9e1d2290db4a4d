//! The geometry of sliding windows, which convolutions and pooling share.

use crate::error::{Decline, Result, ensure};
use crate::ir::shape::{self, Span};
use crate::ir::{DType, Number};
use crate::lowering::Reader;
use crate::mlx::{Array, Operand, guard};

/// Up to here a window is combined from one slice for each offset, which MLX fuses into one kernel.
const LONGEST_SLICED_KERNEL: i64 = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AutoPad {
    Explicit,
    Valid,
    SameUpper,
    SameLower,
}

impl AutoPad {
    /// Splits a total between the two ends.
    pub fn split(self, total: i64) -> (i64, i64) {
        let before = if self == Self::SameUpper { total / 2 } else { (total + 1) / 2 };
        (before, total - before)
    }
}

/// As a node's attributes give it. An empty list stands for the default.
#[derive(Debug, Clone)]
pub struct Window {
    pub kernel: Vec<i64>,
    strides: Vec<i64>,
    dilations: Vec<i64>,
    pads: Vec<i64>,
    pub auto_pad: AutoPad,
    ceil_mode: bool,
}

/// A window along one axis of a given input.
#[derive(Debug, Clone, Copy)]
pub struct Axis {
    pub input: i64,
    pub kernel: i64,
    pub stride: i64,
    pub dilation: i64,
    pub pads: (i64, i64),
    pub output: i64,
}

#[derive(Clone, Copy)]
pub enum Combination {
    Sum,
    Max,
}

/// A list attribute whose entries are at least `least`.
pub fn sizes(node: &mut Reader, name: &str, least: i64) -> Result<Vec<i64>, Decline> {
    let values = node.attr_or(name, Vec::<i64>::new())?;
    let in_range = values.iter().all(|value| (least..=guard::MAX_ELEMENTS).contains(value));
    ensure!(in_range, "{name} is {values:?}, expected values from {least} to {}", guard::MAX_ELEMENTS);
    Ok(values)
}

impl Window {
    pub fn read(node: &mut Reader) -> Result<Self, Decline> {
        use AutoPad::*;
        Ok(Self {
            kernel: sizes(node, "kernel_shape", 1)?,
            strides: sizes(node, "strides", 1)?,
            dilations: sizes(node, "dilations", 1)?,
            pads: sizes(node, "pads", 0)?,
            auto_pad: node.choice(
                "auto_pad",
                &[
                    ("NOTSET", Explicit),
                    ("", Explicit),
                    ("VALID", Valid),
                    ("SAME_UPPER", SameUpper),
                    ("SAME_LOWER", SameLower),
                ],
            )?,
            ceil_mode: node.attr_or("ceil_mode", false)?,
        })
    }

    /// The axes as the attributes give them, with no output size yet.
    pub fn stated(&self, input: &[i64], kernel: &[i64]) -> Result<Vec<Axis>> {
        let rank = input.len();
        let fits = kernel.len() == rank
            && (self.kernel.is_empty() || self.kernel == kernel)
            && kernel.iter().all(|&size| size > 0);
        ensure!(
            fits,
            "a kernel of {kernel:?} does not fit the input's spatial shape {input:?} or kernel_shape"
        );
        for (name, list, length) in [
            ("strides", &self.strides, rank),
            ("dilations", &self.dilations, rank),
            ("pads", &self.pads, 2 * rank),
        ] {
            ensure!(list.is_empty() || list.len() == length, "{name} is {list:?}, expected {length} values");
        }
        let at = |list: &[i64], index: usize, default| list.get(index).copied().unwrap_or(default);
        let pad = |index| if self.auto_pad == AutoPad::Explicit { at(&self.pads, index, 0) } else { 0 };
        let axis = |index: usize| Axis {
            input: input[index],
            kernel: kernel[index],
            stride: at(&self.strides, index, 1),
            dilation: at(&self.dilations, index, 1),
            pads: (pad(index), pad(index + rank)),
            output: 0,
        };
        Ok((0..rank).map(axis).collect())
    }

    pub fn resolve(&self, input: &[i64], kernel: &[i64]) -> Result<Vec<Axis>> {
        let mut axes = self.stated(input, kernel)?;
        for axis in &mut axes {
            if matches!(self.auto_pad, AutoPad::SameUpper | AutoPad::SameLower) {
                let needed =
                    (shape::ceil_div(axis.input, axis.stride) - 1) * axis.stride + axis.reach() - axis.input;
                axis.pads = self.auto_pad.split(needed);
            }
            let room = axis.input + axis.pads.0 + axis.pads.1 - axis.reach();
            // As in ONNX Runtime, the division truncates, so a window may overhang by less than a stride.
            axis.output =
                1 + if self.ceil_mode { shape::ceil_div(room, axis.stride) } else { room / axis.stride };
            if self.ceil_mode && (axis.output - 1) * axis.stride >= axis.input + axis.pads.0 {
                axis.output -= 1;
            }
            ensure!(
                axis.output >= 0,
                "a kernel of {kernel:?} does not fit the padded input, whose spatial shape is {input:?}"
            );
        }
        Ok(axes)
    }
}

impl Combination {
    pub fn neutral(self, dtype: DType) -> Number {
        match self {
            Self::Sum => 0.into(),
            Self::Max => dtype.limits().0,
        }
    }
}

impl Axis {
    /// A window of `kernel` around each position.
    pub fn centred(input: i64, kernel: i64) -> Self {
        Self {
            input,
            kernel,
            stride: 1,
            dilation: 1,
            pads: AutoPad::SameUpper.split(kernel - 1),
            output: input,
        }
    }

    /// How many input positions one window spans.
    pub fn reach(&self) -> i64 {
        (self.kernel - 1) * self.dilation + 1
    }

    /// The padding that makes the windows end exactly with the padded input. It may be negative.
    pub fn exact_pads(&self) -> (i64, i64) {
        (self.pads.0, (self.output - 1) * self.stride + self.reach() - self.input - self.pads.0)
    }

    /// Replaces `axis` by the windows' positions and then their elements, as a view of a padded copy where it can.
    pub fn unfold(&self, x: &Array, axis: usize, fill: impl Operand) -> Result<Array> {
        let dims = shape::splice(x.shape(), axis, &[self.output, self.kernel]);
        if self.output == 0 {
            return Array::zeros(&dims, x.dtype());
        }
        let padded = x.pad_axis(axis, self.exact_pads(), fill)?;
        let strides = shape::strides(padded.shape());
        let steps = [strides[axis] * self.stride, strides[axis] * self.dilation];
        let windows = padded.strided(&dims, &shape::splice(&strides, axis, &steps))?;
        // On every back end, MLX plans a reduction wrongly when windows lie between each other's elements.
        if self.dilation > 1 { windows.contiguous() } else { Ok(windows) }
    }

    /// Reduces each window along `axis` to one element. Padding takes no part.
    pub fn combine(&self, x: &Array, axis: usize, combination: Combination) -> Result<Array> {
        let neutral = combination.neutral(x.dtype());
        if self.kernel > LONGEST_SLICED_KERNEL && self.dilation > 1 && self.output > 0 {
            return self.combine_dilated(x, axis, combination);
        }
        if self.kernel > LONGEST_SLICED_KERNEL || self.output == 0 {
            let (windows, inner) = (self.unfold(x, axis, neutral)?, [axis + 1]);
            return if let Combination::Sum = combination {
                windows.sum(&inner)
            } else {
                windows.max(&inner)
            }?
            .split_axis(axis + 1, &[]);
        }
        let padded = x.pad_axis(axis, self.exact_pads(), neutral)?;
        let at = |offset| self.at_offset(&padded, axis, offset);
        (1..self.kernel).try_fold(at(0)?, |so_far, offset| match combination {
            Combination::Sum => so_far.add(at(offset)?),
            Combination::Max => so_far.maximum(at(offset)?),
        })
    }

    /// Each window's element at that offset. `padded` has the `exact_pads`.
    pub fn at_offset(&self, padded: &Array, axis: usize, offset: i64) -> Result<Array> {
        padded.slice(
            &Span { start: offset * self.dilation, step: self.stride, count: self.output }
                .on(axis, padded.shape()),
        )
    }

    /// In rows as long as the dilation, a window's elements lie in one column and next to each other.
    fn combine_dilated(&self, x: &Array, axis: usize, combination: Combination) -> Result<Array> {
        let (neutral, (before, after)) = (combination.neutral(x.dtype()), self.exact_pads());
        let length = before + self.input + after;
        let rows = shape::ceil_div(length, self.dilation);
        let padded = x.pad_axis(axis, (before, after + rows * self.dilation - length), neutral)?;
        let output = rows - self.kernel + 1;
        let dense = Self { input: rows, kernel: self.kernel, stride: 1, dilation: 1, pads: (0, 0), output };
        let all = dense.combine(&padded.split_axis(axis, &[rows, self.dilation])?, axis, combination)?;
        self.at_offset(&all.reshape(&shape::splice(x.shape(), axis, &[output * self.dilation]))?, axis, 0)
    }
}
