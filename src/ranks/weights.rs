//! One rank's weights. Those in a file are read in pieces and not mapped, so that the rest never enters memory.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::stored_bytes;
use crate::error::{Error, Result};
use crate::ir::shape::{self, Span};
use crate::ir::{Attribute, Constant, Graph, Tensor, TensorView, ValueId, ValueInfo, WeightId, WeightSource};

/// Some spans of one axis of a constant, seen in these dimensions.
#[derive(Clone, PartialEq)]
pub struct Cut {
    pub dims: Vec<i64>,
    pub axis: usize,
    pub spans: Vec<Span>,
}

/// By the value that is the result.
pub type Cuts = HashMap<ValueId, Cut>;

struct Part {
    of: WeightId,
    info: ValueInfo,
    cut: Option<Cut>,
}

#[derive(Default)]
pub struct Parts(Vec<Part>);

pub struct OwnWeights<'a> {
    pub parts: Parts,
    pub source: &'a dyn WeightSource,
}

impl Cut {
    pub fn shape(&self) -> Vec<i64> {
        shape::splice(&self.dims, self.axis, &[self.spans.iter().map(|it| it.count).sum()])
    }

    /// `read` fills a buffer from an offset among the whole's bytes.
    pub fn gather(&self, element: usize, read: impl Fn(&mut [u8], usize) -> Result<()>) -> Result<Vec<u8>> {
        let unit = shape::size(&self.dims[self.axis + 1..])? as usize * element;
        let mut bytes = Vec::with_capacity(shape::size(&self.shape())? as usize * element);
        for row in 0..shape::size(&self.dims[..self.axis])? {
            for span in &self.spans {
                let filled = bytes.len();
                bytes.resize(filled + span.count as usize * unit, 0);
                read(&mut bytes[filled..], (row * self.dims[self.axis] + span.start) as usize * unit)?;
            }
        }
        Ok(bytes)
    }

    pub fn of(&self, whole: &Tensor<impl AsRef<[u8]>>) -> Result<Vec<u8>> {
        self.gather(whole.dtype().size(), |part, at| {
            part.copy_from_slice(&whole.bytes()[at..][..part.len()]);
            Ok(())
        })
    }
}

impl Parts {
    /// Numbers the weights that the graph still reads anew.
    pub fn of(graph: &mut Graph, cuts: &Cuts) -> Self {
        let mut parts = Self::default();
        parts.collect(graph, cuts);
        parts
    }

    fn collect(&mut self, graph: &mut Graph, cuts: &Cuts) {
        let consumers = graph.consumers();
        for (id, info) in graph.values.iter_mut().enumerate() {
            let Some(Constant::Weight(of)) = info.constant else { continue };
            let (is_read, cut) =
                (!consumers[id].is_empty() || graph.outputs.contains(&id), cuts.get(&id).cloned());
            info.constant = is_read.then(|| {
                let known = self.0.iter().position(|it| it.of == of && it.cut == cut);
                Constant::Weight(known.unwrap_or_else(|| {
                    self.0.push(Part { of, info: info.clone(), cut });
                    self.0.len() - 1
                }))
            });
        }
        for (_, attribute) in graph.nodes.iter_mut().flat_map(|it| &mut it.attributes) {
            if let Attribute::Graph(body) = attribute {
                self.collect(Arc::make_mut(body), &Cuts::new());
            }
        }
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(|it| stored_bytes(&it.info)).sum()
    }
}

impl WeightSource for OwnWeights<'_> {
    fn count(&self) -> usize {
        self.parts.0.len()
    }

    fn byte_size(&self, id: WeightId) -> Result<usize> {
        Ok(stored_bytes(&self.parts.0[id].info))
    }

    fn weight(&self, id: WeightId) -> Result<TensorView<'_>> {
        let Part { of, info, cut } = &self.parts.0[id];
        // The source unpacks 4-bit elements.
        let plain = info.dtype().filter(|it| it.bits() != 4).zip(info.fixed_shape());
        let Some(((dtype, dims), (path, start))) = plain.zip(self.source.place_on_disk(*of)?) else {
            let whole = self.source.weight(*of)?;
            return cut.as_ref().map_or(Ok(whole.clone()), |cut| {
                Tensor::new(whole.dtype(), cut.shape(), cut.of(&whole)?.into())
            });
        };
        let failed = |error: std::io::Error| Error::Invalid(format!("{}: {error}", path.display()));
        let (file, size) = (File::open(&path).map_err(failed)?, shape::size(&dims)?);
        let cut = cut.clone().unwrap_or(Cut { dims: vec![size], axis: 0, spans: vec![Span::new(0, size)] });
        let bytes =
            cut.gather(dtype.size(), |part, at| file.read_exact_at(part, start + at as u64).map_err(failed))?;
        Tensor::new(dtype, dims, bytes.into())
    }
}
