//! Matrix products and transforms.

use std::ffi::CStr;

use super::reduction::kernel_dtype;
use crate::error::{Error, Result, ensure};
use crate::ir::{DType, shape};
use crate::mlx::call::{ArrayList, build, check, int};
use crate::mlx::device::{self, Backend, Device};
use crate::mlx::guard::{self, Fault, Primitive};
use crate::mlx::{Array, Operand, gradient, sys, tally};

/// `N` rows of `K` weights, each `scale * q + bias` with one scale and bias for each group in a row.
#[derive(Clone)]
pub struct QuantizedMatrix {
    /// uint32 `[N, K * bits / 32]`, the first weight in the lowest bits.
    pub words: Array,
    /// `[N, K / group]`.
    pub scales: Array,
    pub biases: Array,
    pub group: i64,
    pub bits: i64,
}

/// Which matrix each row is multiplied by.
pub struct Chosen {
    /// uint32 and in range. Their shape broadcasts against the rows' leading axes, and nothing is empty.
    pub indices: Array,
    /// Then they ascend, and there is one for each row.
    pub are_sorted: bool,
}

fn given(value: i64) -> Result<sys::mlx_optional_int> {
    Ok(sys::mlx_optional_int { value: int(value)?, has_value: true })
}

impl QuantizedMatrix {
    pub fn dequantize(&self) -> Result<Array> {
        let Self { words, scales, biases, group, bits } = self;
        let [rows, groups] = shape::dims(scales.shape(), "the scales")?;
        if rows == 0 {
            return Array::zeros(&[0, groups * group], scales.dtype());
        }
        let (group, bits, none) = (given(*group)?, given(*bits)?, Array::raw_or_unset(None));
        build!([words] mlx_dequantize(words.raw(), scales.raw(), biases.raw(), group, bits, c"affine".as_ptr(), none, Default::default()))
    }
}

impl Array {
    /// MLX's own quantizer, for a matrix whose rows hold whole groups.
    pub fn quantize(&self, group: i64, bits: i64) -> Result<QuantizedMatrix> {
        let (mut parts, stream, none) =
            (ArrayList::unset(), device::selected()?.stream, Self::raw_or_unset(None));
        // SAFETY: the array is live, and mlx-c fills an unset list.
        check(unsafe {
            sys::mlx_quantize(
                &mut parts.0,
                self.raw(),
                given(group)?,
                given(bits)?,
                c"affine".as_ptr(),
                none,
                stream,
            )
        })?;
        let [words, scales, biases] = parts
            .to_vec()?
            .try_into()
            .map_err(|_| Error::Mlx("quantize gave other than three arrays".into()))?;
        Ok(QuantizedMatrix { words, scales, biases, group, bits })
    }

    /// The shape of a product as NumPy's `matmul` defines it.
    pub fn product_shape(a: &[i64], b: &[i64]) -> Result<Vec<i64>> {
        let (a_batch, a_matrix) = a.split_at(a.len().saturating_sub(2));
        let (b_batch, b_matrix) = b.split_at(b.len().saturating_sub(2));
        let fits = !a.is_empty() && a_matrix.last() == b_matrix.first();
        ensure!(fits, "shapes {a:?} and {b:?} cannot be multiplied: their inner dimensions must match");
        Ok([&shape::broadcast(a_batch, b_batch)?, &a_matrix[..a_matrix.len() - 1], &b_matrix[1..]].concat())
    }

    pub fn matmul(&self, other: &Self) -> Result<Self> {
        guard::require(Primitive::Product, self.dtype())?;
        let result = Self::product_shape(self.shape(), other.shape())?;
        if self.is_empty() || other.is_empty() {
            return Self::zeros(&result, self.dtype());
        }
        // MLX would fold the leading axes into rows too, with reshapes that cannot be merged with ours.
        if self.rank() > 2 && other.rank() == 2 {
            return self.as_matrix(self.rank() - 1)?.matmul(other)?.reshape(&result);
        }
        let wide = kernel_dtype(self.dtype())?;
        let (a, b) = (self.cast(wide)?, other.to_array(self.dtype())?.cast(wide)?);
        tally::count_product(&result, a.shape()[a.rank() - 1], b.size());
        build!([&a, &b] mlx_matmul(a.raw(), b.raw()))?.cast(self.dtype())
    }

    /// `self @ other + bias`, in one kernel where the shapes allow.
    pub fn matmul_add(&self, other: &Self, bias: &Self) -> Result<Self> {
        guard::require(Primitive::Product, self.dtype())?;
        let result = Self::product_shape(self.shape(), other.shape())?;
        let plain = self.rank() >= 2 && other.rank() == 2 && !self.is_empty() && !other.is_empty();
        let has_every_row = bias.shape() == result;
        let folds =
            self.rank() == 2 || has_every_row || bias.shape().iter().rev().skip(1).all(|&dim| dim == 1);
        let is_column = result.last() == Some(&1) && bias.size() > 1;
        if !plain || !shape::broadcasts_to(bias.shape(), &result) || !folds || is_column {
            return self.matmul(other)?.add(bias);
        }
        if self.rank() > 2 {
            let rows = self.rank() - 1;
            let bias = if has_every_row { bias.as_matrix(rows)? } else { bias.flatten()? };
            return self.as_matrix(rows)?.matmul_add(other, &bias)?.reshape(&result);
        }
        guard::avoid(Fault::ColumnOfBiases, other.shape()[1] == 1 && bias.size() > 1)?;
        let wide = kernel_dtype(self.dtype())?;
        let [a, b, c] = [self, other, bias].map(|it| it.to_array(self.dtype())?.cast(wide));
        let (a, b, c) = (a?, b?, c?);
        tally::count_product(&result, b.shape()[0], b.size());
        build!([&a, &b, &c] mlx_addmm(c.raw(), a.raw(), b.raw(), 1.0, 1.0))?.cast(self.dtype())
    }

    /// `self @ matrix.T`, without a float copy of the matrix.
    pub fn matmul_quantized(&self, matrix: &QuantizedMatrix) -> Result<Self> {
        let [rows, groups] = shape::dims(matrix.scales.shape(), "the scales")?;
        let result = Self::product_shape(self.shape(), &[groups * matrix.group, rows])?;
        if self.is_empty() || rows == 0 {
            return Self::zeros(&result, self.dtype());
        }
        // On Hopper, rows of one group get a kernel that rounds to TF32, and was seen to write nothing. They are short.
        if groups == 1 && device::selected()?.backend == Backend::Cuda {
            return self.matmul(&matrix.dequantize()?.cast(self.dtype())?.transposed()?);
        }
        let wide = kernel_dtype(self.dtype())?;
        if gradient::is_recording() && device::selected()?.backend == Backend::Cpu {
            return self.cast(wide)?.matmul_through_floats(matrix)?.cast(self.dtype());
        }
        let (x, scales, biases) =
            (self.with_rank(2)?.cast(wide)?, matrix.scales.cast(wide)?, matrix.biases.cast(wide)?);
        let (group, bits, mode) = (given(matrix.group)?, given(matrix.bits)?, c"affine".as_ptr());
        tally::count_product(&result, groups * matrix.group, rows * groups * matrix.group);
        x.by_rows(|x| build!([x] mlx_quantized_matmul(x.raw(), matrix.words.raw(), scales.raw(), biases.raw(), true, group, bits, mode)))?
            .cast(self.dtype())?
            .reshape(&result)
    }

    /// The CPU's quantized product is many times slower than BLAS for the rows of a batch. The float matrix is made
    /// again for the gradient, so that no more than a few are held.
    fn matmul_through_floats(&self, matrix: &QuantizedMatrix) -> Result<Self> {
        let (packed, [scales, biases]) = (matrix.clone(), [&matrix.scales, &matrix.biases]);
        let floats_for = move |x: &Self| {
            let [scales, biases] = [&packed.scales, &packed.biases].map(|it| it.cast(x.dtype()));
            QuantizedMatrix { words: packed.words.after([x])?, scales: scales?, biases: biases?, ..packed }
                .dequantize()
        };
        self.matmul(&floats_for(self)?.transposed()?)?
            .with_gradient(&[self, scales, biases], move |_, _, slope| {
                Ok(vec![slope.matmul(&floats_for(slope)?)?])
            })
    }

    /// `self @ matrices[chosen].T`, without gathering the matrices.
    pub fn matmul_chosen(
        &self,
        matrices: &Self,
        Chosen { indices: chosen, are_sorted }: &Chosen,
    ) -> Result<Self> {
        let (wide, turned) = (kernel_dtype(self.dtype())?, matrices.transposed()?);
        Self::product_shape(self.shape(), &turned.shape()[1..])?;
        let (x, turned) = (self.cast(wide)?, turned.to_array(self.dtype())?.cast(wide)?);
        tally::count_product(chosen.shape(), x.shape()[x.rank() - 2] * shape::size(&turned.shape()[1..])?, 0);
        build!([&x, &turned] mlx_gather_mm(x.raw(), turned.raw(), Self::raw_or_unset(None), chosen.raw(), *are_sorted))?.cast(self.dtype())
    }

    /// As `matmul_chosen`, for matrices whose arrays have a leading axis.
    pub fn matmul_chosen_quantized(
        &self,
        matrices: &QuantizedMatrix,
        Chosen { indices: chosen, are_sorted }: &Chosen,
    ) -> Result<Self> {
        let [_, rows, groups] = shape::dims(matrices.scales.shape(), "the scales")?;
        Self::product_shape(self.shape(), &[groups * matrices.group, rows])?;
        let wide = kernel_dtype(self.dtype())?;
        let (x, scales, biases) =
            (self.cast(wide)?, matrices.scales.cast(wide)?, matrices.biases.cast(wide)?);
        let (group, bits, every_row) =
            (given(matrices.group)?, given(matrices.bits)?, Self::raw_or_unset(None));
        tally::count_product(chosen.shape(), x.shape()[x.rank() - 2] * rows * groups * matrices.group, 0);
        build!([&x, &scales] mlx_gather_qmm(
            x.raw(), matrices.words.raw(), scales.raw(), biases.raw(), every_row, chosen.raw(), true, group, bits, c"affine".as_ptr(), *are_sorted
        ))?
        .cast(self.dtype())
    }

    /// The discrete Fourier transform of `length` points along `axis`. The last axis holds the real and
    /// imaginary parts, as float32.
    pub fn fourier(&self, axis: usize, length: i64, inverse: bool) -> Result<Self> {
        guard::fourier_length(length)?;
        let parts = self.pad_axis(axis, (0, length - self.shape()[axis]), 0)?;
        if parts.is_empty() || length == 1 {
            return Ok(parts);
        }
        tally::count_elements(parts.size() * i64::from(length.ilog2()));
        let (x, points, along) = (parts.contiguous()?.bit_cast(DType::Complex64)?, int(length)?, int(axis)?);
        let spectrum = match inverse {
            true => build!([&x] mlx_fft_ifft(x.raw(), points, along, sys::MLX_FFT_NORM_BACKWARD)),
            false => build!([&x] mlx_fft_fft(x.raw(), points, along, sys::MLX_FFT_NORM_BACKWARD)),
        };
        // A bit cast has no gradient.
        let factor = (length as f64).powi(if inverse { -1 } else { 1 });
        let backward = move |_: &[Self], _: &Self, slope: &Self| {
            Ok(vec![slope.fourier(axis, length, !inverse)?.mul(factor)?])
        };
        spectrum?.contiguous()?.bit_cast(DType::F32)?.with_gradient(&[&parts], backward)
    }

    /// As NumPy's `einsum`, on floats of one type.
    pub fn einsum(equation: &CStr, operands: &[Self]) -> Result<Self> {
        let dtype = operands[0].dtype();
        guard::require(Primitive::Product, dtype)?;
        if operands.iter().any(Self::is_empty) {
            // MLX finds the shape of the result, with an otherwise unused size standing in for 0.
            let unused = (2..).find(|size| operands.iter().all(|it| !it.shape().contains(size))).unwrap_or(2);
            let swap = |dims: &[i64], from, to| {
                dims.iter().map(|&dim| if dim == from { to } else { dim }).collect::<Vec<_>>()
            };
            let filled = operands.iter().map(|it| Self::zeros(&swap(it.shape(), 0, unused), dtype));
            return Self::zeros(
                &swap(Self::einsum(equation, &filled.collect::<Result<Vec<_>>>()?)?.shape(), unused, 0),
                dtype,
            );
        }
        // What is no matrix product becomes a plain sum, which MLX would accumulate in half precision.
        let is_product = sums_only_in_a_product(&equation.to_string_lossy());
        let wide = if is_product { dtype } else { dtype.widened() };
        guard::avoid(Fault::HalfSum, !is_product && wide != wide.widened())?;
        let wide = kernel_dtype(wide)?;
        let list = ArrayList::new(
            &operands.iter().map(|it| it.to_array(dtype)?.cast(wide)).collect::<Result<Vec<_>>>()?,
        );
        let result = build!([&operands[0]] mlx_einsum(equation.as_ptr(), list.0))?;
        // In a product of two matrices, each of the three lengths is in two of the arrays.
        tally::count_product(
            &operands.iter().map(|it| it.size().isqrt()).collect::<Vec<_>>(),
            result.size().isqrt(),
            0,
        );
        result.cast(dtype)
    }

    /// Of each square matrix in the last two axes. No GPU has this, so it runs on the CPU stream.
    pub fn determinant(&self) -> Result<Self> {
        if self.is_empty() {
            return Self::full(&self.shape()[..self.rank() - 2], 1, self.dtype());
        }
        let cpu = device::target(Device::Cpu)?.stream;
        self.widened(|x| build!(on cpu, &[x], mlx_linalg_det(x.raw())))
    }
}

/// Whether an equation has two terms, and sums over nothing but the letters that they share.
fn sums_only_in_a_product(equation: &str) -> bool {
    let (terms, result) = equation.split_once("->").map_or((equation, None), |it| (it.0, Some(it.1)));
    let [left, right] = terms.split(',').collect::<Vec<_>>()[..] else { return false };
    let is_kept = |label| match result {
        Some(result) => result.contains(label),
        None => label == '.' || terms.matches(label).count() == 1,
    };
    let is_shared = |label| label != '.' && left.contains(label) && right.contains(label);
    left.chars().chain(right.chars()).all(|label| is_shared(label) || is_kept(label))
}

#[cfg(test)]
mod tests {
    use super::sums_only_in_a_product;

    #[test]
    fn an_einsum_stays_in_half_precision_only_as_a_product() {
        for equation in ["bij,jk->bik", "...ij,...jk->...ik", "ij,jk", "...i,i", "i,j->ij"] {
            assert!(sums_only_in_a_product(equation), "{equation}");
        }
        for equation in ["ij->i", "ijk,j->j", "...i,...i->", "ii,j", "ij,jk,kl->il"] {
            assert!(!sums_only_in_a_product(equation), "{equation}");
        }
    }
}
