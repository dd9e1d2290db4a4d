//! Linear quantization: `real = (integer - zero) * scale`.

use super::packed::{pack, unpack};
use crate::error::{Decline, Result, ensure};
use crate::ir::DType::{self, F32, I8, I16, I32, U8, U16};
use crate::ir::{Constant, Types, shape};
use crate::kernels;
use crate::lowering::{Context, In, Lowering, Reader};
use crate::mlx::Array;

pub const BYTES: Types = Types::of(&[I8, U8]);
const QUANTIZED: Types = BYTES.or(Types::NIBBLE).or(Types::of(&[I16, U16]));

/// Rounds `steps`, which are float32 multiples of the scale, adds the zero point and saturates.
pub fn to_integers(steps: &Array, zero: Option<&Array>, dtype: DType) -> Result<Array> {
    let ((least, greatest), rounded) = (dtype.limits(), steps.round()?);
    let shifted = zero.map_or(Ok(rounded.clone()), |zero| rounded.add(zero.cast(F32)?))?;
    shifted.clamp(least.float(), greatest.float())?.cast(dtype)
}

/// `integers - zero`, as float32.
pub fn centred(integers: &Array, zero: Option<&Array>) -> Result<Array> {
    match zero {
        Some(zero) if integers.dtype() == I32 => integers.sub(zero)?.cast(F32),
        Some(zero) => integers.cast(F32)?.sub(zero.cast(F32)?),
        None => integers.cast(F32),
    }
}

/// Which elements share a scale and a zero point.
#[derive(Debug, Clone, Copy)]
pub struct Granularity {
    pub axis: i64,
    /// 0 for one parameter in all, or one for each position along the axis.
    pub block: i64,
}

impl Granularity {
    pub fn read(node: &mut Reader) -> Result<Self, Decline> {
        let granularity = Self { axis: node.attr_or("axis", 1)?, block: node.attr_or("block_size", 0)? };
        ensure!(granularity.block >= 0, "block_size is {}, expected 0 or more", granularity.block);
        Ok(granularity)
    }

    /// A parameter in a shape that broadcasts to a tensor of `dims`.
    pub fn spread(self, parameter: &Array, dims: &[i64], what: &str) -> Result<Array> {
        if parameter.size() == 1 {
            return parameter.reshape(&[]);
        }
        let axis = shape::axis(self.axis, dims.len())?;
        if self.block == 0 {
            shape::expect(parameter.shape(), &dims[axis..=axis], what)?;
            return parameter.along(axis, dims.len());
        }
        shape::expect(
            parameter.shape(),
            &shape::splice(dims, axis, &[shape::ceil_div(dims[axis], self.block)]),
            what,
        )?;
        parameter.take(&Array::iota(dims[axis], I32)?.div_flooring(self.block.min(dims[axis].max(1)))?, axis)
    }
}

struct Parameters {
    scale: In,
    zero: Option<In>,
    granularity: Granularity,
}

impl Parameters {
    fn read(node: &mut Reader, integers: DType) -> Result<Self, Decline> {
        node.ignore("output_dtype", "the output has that type");
        Ok(Self {
            scale: node.input(1, Types::GPU_FLOAT)?,
            zero: node.optional_input(2, Types::of(&[integers]))?,
            granularity: Granularity::read(node)?,
        })
    }

    fn spread(&self, cx: &Context, dims: &[i64]) -> Result<(Array, Option<Array>)> {
        let zero = cx
            .optional(self.zero)?
            .map(|zero| self.granularity.spread(&zero, dims, "the zero point"))
            .transpose()?;
        Ok((self.granularity.spread(&cx.array(self.scale)?, dims, "the scale")?.cast(F32)?, zero))
    }
}

/// With one scale for the whole tensor, the op works in any layout.
fn finish(node: &Reader, lowering: Lowering) -> Lowering {
    let single = |index| {
        node.info(index)
            .is_none_or(|it| it.fixed_shape().is_some_and(|dims| dims.iter().all(|&dim| dim == 1)))
    };
    if single(1) && single(2) { lowering.elementwise() } else { lowering }
}

pub fn quantize(node: &mut Reader) -> Result<Lowering, Decline> {
    node.ignore("saturate", "float8 only");
    node.ignore("precision", "ONNX Runtime divides in float32 whatever it says");
    let (x, dtype) = (node.input(0, Types::GPU_FLOAT.or(Types::of(&[I32])))?, node.output_dtype(0)?);
    ensure!(QUANTIZED.contains(dtype), "the output is {dtype}, supported: {QUANTIZED}");
    let parameters = Parameters::read(node, dtype)?;
    let lowering = Lowering::new(move |cx| {
        let (scale, zero) = parameters.spread(cx, &cx.shape(x))?;
        to_integers(&cx.array(x)?.cast(F32)?.div(scale)?, zero.as_ref(), dtype)
    });
    Ok(finish(node, lowering))
}

pub fn dequantize(node: &mut Reader) -> Result<Lowering, Decline> {
    let weight = node.info(0).filter(|info| matches!(info.constant, Some(Constant::Weight(_))));
    let packed_shape = weight
        .filter(|info| info.dtype().is_some_and(|dtype| dtype.bits() == 4))
        .and_then(|info| info.fixed_shape());
    let x = match packed_shape {
        Some(_) => {
            node.prepared("nibbles in pairs", &[(0, Types::NIBBLE)], |it| pack(&it[0].flatten()?, 4))?
        }
        None => node.input(0, QUANTIZED.or(Types::of(&[I32])))?,
    };
    let (parameters, dtype, unpacks) =
        (Parameters::read(node, x.dtype)?, node.output_dtype(0)?, packed_shape.is_some());
    let lowering = Lowering::new(move |cx| {
        let integers = match &packed_shape {
            Some(dims) => unpack(&cx.array(x)?, 4, x.dtype.storage())?
                .narrow(0, 0, shape::size(dims)?)?
                .reshape(dims)?,
            None => cx.array(x)?,
        };
        let (scale, zero) = parameters.spread(cx, integers.shape())?;
        centred(&integers, zero.as_ref())?.mul(scale)?.cast(dtype)
    });
    let lowering = if unpacks { lowering } else { finish(node, lowering) };
    Ok(if weight.is_some() { lowering.expands() } else { lowering })
}

pub fn fit_to_bytes(x: &Array) -> Result<[Array; 3]> {
    kernels::fit_to_bytes(x, fit_by_reducing)
}

fn fit_by_reducing(x: &Array) -> Result<[Array; 3]> {
    let all: Vec<_> = (0..x.rank()).collect();
    let (least, greatest) = (x.min(&all)?.minimum(0)?.reshape(&[])?, x.max(&all)?.maximum(0)?.reshape(&[])?);
    let scale = greatest.sub(&least)?.div(255.0)?.or_else(&greatest.ne(&least)?, 1)?;
    let zero = to_integers(&least.div(&scale)?.neg()?, None, U8)?;
    Ok([to_integers(&x.div(&scale)?, Some(&zero), U8)?, scale, zero])
}

pub fn quantize_dynamically(node: &mut Reader) -> Result<Lowering, Decline> {
    let x = node.input(0, Types::of(&[F32]))?;
    node.makes_outputs(3);
    Ok(Lowering::many(move |cx| fit_to_bytes(&cx.array(x)?)))
}
