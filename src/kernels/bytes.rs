//! Dynamic quantization to bytes, and products of few rows of bytes, which need no float copy of the weights.

use super::{LANES, kernel, parameters, trust};
use crate::error::Result;
use crate::ir::DType::{F32, I32, U8};
use crate::ir::shape;
use crate::mlx::{self, Array, Kernel, Launch, Setting, THREADS, Work};

static RANGE: Kernel = kernel!("byte_range", [], strided: false);
static FIT: Kernel = kernel!("byte_fit", [], strided: false);
/// Strided only so that a single zero point is not padded. It is given packed arrays.
static PRODUCT: Kernel = kernel!("byte_product", [], strided: true);

/// Each SIMD group of the second kernel reads a pair of numbers from each of the first's.
const MOST_GROUPS: i64 = 256;
const ELEMENTS_FOR_A_THREAD: i64 = 8;
/// With more, MLX's float product repays converting the weights.
const MOST_ROWS: i64 = 256;
/// int32 holds any sum of this many products of bytes.
const MOST_TERMS: i64 = 1 << 15;

/// uint8 values, and the scale and the zero point that cover the range of the float32 `x` and 0.
pub fn fit_to_bytes(x: &Array, compose: fn(&Array) -> Result<[Array; 3]>) -> Result<[Array; 3]> {
    let trial = || {
        let x = trust::sample(&[5, 1003], F32, 0)?.add(0.25)?;
        Ok(launch_fit(&x)?.into_iter().zip(compose(&x)?).collect())
    };
    match !x.is_empty() && trust::allows(&FIT, &[], trial)? {
        true => launch_fit(x),
        false => compose(x),
    }
}

fn launch_fit(x: &Array) -> Result<[Array; 3]> {
    let threadgroups = shape::ceil_div(x.size(), THREADS * ELEMENTS_FOR_A_THREAD).min(MOST_GROUPS);
    let (rows, shares) =
        (x.source_of_rows().map_or_else(|| x.with_rank(1), Ok)?, threadgroups * THREADS / LANES);
    let sizes = parameters(I32, &[x.size(), shares])?;
    let [reaches] = RANGE.launch(&Launch {
        settings: &[],
        inputs: &[("x", &rows), ("sizes", &sizes)],
        outputs: &[("reaches", &[2, shares], F32)],
        threadgroups,
    })?;
    let [q, scale, zero] = FIT.launch(&Launch {
        settings: &[],
        inputs: &[("x", &rows), ("reaches", &reaches), ("sizes", &sizes)],
        outputs: &[("q", rows.shape(), U8), ("scale", &[1], F32), ("zero", &[1], U8)],
        threadgroups,
    })?;
    Ok([q.reshape(x.shape())?, scale.reshape(&[])?, zero.reshape(&[])?])
}

/// Bytes, and their zero point, which broadcasts against them.
pub type Factor = (Array, Array);

/// Exact, as int32.
pub fn byte_product(a: &Factor, b: &Factor, compose: fn(&Factor, &Factor) -> Result<Array>) -> Result<Array> {
    let result = Array::product_shape(a.0.shape(), b.0.shape())?;
    let &[terms, columns] = b.0.shape() else { return compose(a, b) };
    let (rows, by_column) = (a.0.size() / terms.max(1), b.1.size() > 1);
    let rows_at_once = if rows > 2 { 8 } else { 1 };
    let settings = &[
        // The text does not name these two. They tell the variants apart.
        ("LEFT", Setting::Type(a.0.dtype())),
        ("RIGHT", Setting::Type(b.0.dtype())),
        ("ROWS", Setting::Int(rows_at_once as u16)),
        ("BY_COLUMN", Setting::Bool(by_column)),
    ];
    let launch = |a: &Factor, b: &Factor| {
        let (left, columns) = (a.0.as_matrix(a.0.rank() - 1)?.contiguous()?, b.0.shape()[1]);
        let rows = left.shape()[0];
        let zeros = if by_column { b.1.flatten()?.contiguous() } else { b.1.flatten() }?;
        let [y] = PRODUCT.launch(&Launch {
            settings,
            inputs: &[
                ("a", &left),
                ("b", &b.0.contiguous()?),
                ("a_zero", &a.1.flatten()?),
                ("b_zero", &zeros),
            ],
            outputs: &[("y", &[rows, columns], I32)],
            threadgroups: shape::ceil_div(rows, rows_at_once) * shape::ceil_div(columns, LANES),
        })?;
        Ok::<_, crate::error::Error>(y)
    };
    let trial = || {
        let sample = |(like, _): &Factor, dims: &[i64], zeros: i64| -> Result<Factor> {
            Ok((
                trust::sample(dims, like.dtype(), dims[0] as u64)?,
                trust::sample(&[zeros], like.dtype(), 1)?,
            ))
        };
        let (a, b) = (sample(a, &[9, 77], 1)?, sample(b, &[77, 38], if by_column { 38 } else { 1 })?);
        Ok(vec![(launch(&a, &b)?, compose(&a, &b)?)])
    };
    let has_plain_zeros = a.1.size() == 1 && (!by_column || b.1.shape().last() == Some(&b.1.size()));
    // Fewer than eight elements would lie in another address space.
    let fits = (1..=MOST_ROWS).contains(&rows) && (8..=MOST_TERMS).contains(&terms) && columns >= 8;
    if !(has_plain_zeros && fits && trust::allows(&PRODUCT, settings, trial)?) {
        return compose(a, b);
    }
    // A CPU multiplies and reads four bytes in the time of one float.
    mlx::count_work(Work {
        multiplications: rows * b.0.size() / 4,
        weights: b.0.size() / 4,
        ..Work::default()
    });
    launch(a, b)?.reshape(&result)
}
