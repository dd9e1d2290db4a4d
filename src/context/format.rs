//! A partition as bytes: the mark, the version, the length of the header, the header in CBOR, and the weights.
//!
//! The header has the graph before any fusion, so a later release and other options can still make the best of it.
//! Users keep these files: `tests/test_context.py` opens one of each version.

use std::borrow::Cow;
use std::io::Write;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, ensure};
use crate::ir::{DType, Graph, Tensor, TensorView, WeightId, WeightSource};

const MARK: &[u8; 8] = b"ort-mlx\0";
const VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
pub struct Header {
    /// Its node has the same, which tells a file of another save apart.
    pub stamp: String,
    pub graph: Graph,
    pub opsets: Vec<(String, i64)>,
    /// The type, shape and number of bytes of each.
    weights: Vec<(DType, Vec<i64>, usize)>,
}

pub struct Weights<'a>(Vec<TensorView<'a>>);

impl Header {
    pub fn new(
        stamp: String,
        graph: Graph,
        opsets: Vec<(String, i64)>,
        of: &dyn WeightSource,
    ) -> Result<Self> {
        let describe = |id| of.weight(id).map(|it| (it.dtype(), it.shape().into(), it.bytes().len()));
        Ok(Self { stamp, graph, opsets, weights: (0..of.count()).map(describe).collect::<Result<_>>()? })
    }

    pub fn write(&self, weights: &dyn WeightSource, to: &mut impl Write) -> Result<()> {
        let mut header = Vec::new();
        ciborium::into_writer(self, &mut header).map_err(|error| Error::Internal(error.to_string()))?;
        let mut put = |bytes: &[u8]| to.write_all(bytes).map_err(|error| Error::Invalid(error.to_string()));
        put(&[*MARK, VERSION.to_le_bytes(), (header.len() as u64).to_le_bytes()].concat())?;
        put(&header)?;
        (0..weights.count()).try_for_each(|id| put(weights.weight(id)?.bytes()))
    }
}

pub fn read(mut bytes: &[u8]) -> Result<(Header, Weights<'_>)> {
    ensure!(bytes.starts_with(MARK), "it was not written by ort-mlx");
    let mut take = |count| {
        bytes
            .split_off(..count)
            .ok_or_else(|| Error::Invalid("it is cut short; compile the model again".into()))
    };
    let start = take(24)?.as_chunks().0;
    let [version, length] = [start[1], start[2]].map(u64::from_le_bytes);
    ensure!(version == VERSION, "its format has version {version}, expected {VERSION}; upgrade ort-mlx");
    let header: Header = ciborium::from_reader(take(length as usize)?)
        .map_err(|error| Error::Invalid(format!("it is damaged: {error}")))?;
    let view = |(dtype, shape, count): &(DType, Vec<i64>, usize)| {
        Tensor::new(*dtype, shape.clone(), Cow::from(take(*count)?))
    };
    let weights = Weights(header.weights.iter().map(view).collect::<Result<_>>()?);
    Ok((header, weights))
}

impl WeightSource for Weights<'_> {
    fn count(&self) -> usize {
        self.0.len()
    }

    fn weight(&self, id: WeightId) -> Result<TensorView<'_>> {
        Ok(self.0[id].clone())
    }
}
