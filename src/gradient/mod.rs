//! Gradients of a model, and the steps of an optimizer. `python/ort_mlx/training/` asks for them.

mod adamw;
mod head;
mod reach;
mod tokens;

use std::collections::HashMap;

use serde::Deserialize;

pub use self::adamw::AdamW;
pub use self::head::split_off;
pub use self::reach::check;
use self::tokens::Tokens;
use crate::error::{Error, Result, ensure};
use crate::exec::Caller;
use crate::ir::{DType, Tensor, shape};
use crate::lowering::Value;
use crate::mlx::gradient::{Recording, Settings};
use crate::mlx::{self, Array};
use crate::requests::Sent;
use crate::requests::loading::Model;
use crate::requests::objects::{self, Named};

/// The value of a loss on some inputs, and its gradients.
#[derive(Deserialize)]
pub struct Differentiate {
    model: Named<Model>,
    inputs: HashMap<String, Sent>,
    sources: Vec<Source>,
    loss: Loss,
    wants_gradients: bool,
    settings: Settings,
}

/// The elements of some inputs, one after another. Its gradient has the same form.
#[derive(Deserialize)]
struct Source {
    #[serde(deserialize_with = "objects::array")]
    array: Array,
    parts: Vec<(String, Vec<i64>)>,
    /// The inputs are the array times these, in their own types.
    #[serde(deserialize_with = "objects::optional_array")]
    factors: Option<Array>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Loss {
    /// The sum of the model's result times this, if it is no scalar. The value that is returned is the result.
    Weighted(Option<Sent>),
    /// The sum of each position's cross-entropy times its weight.
    Tokens { targets: Sent, weights: Sent, rows_at_once: i64 },
}

impl Differentiate {
    /// Returns the value, and then the gradient by each source if they are wanted.
    pub fn compute(&self, data: &[u8]) -> Result<Vec<Array>> {
        let (model, partition) = (&self.model.0, self.model.0.partition()?);
        let read = |name: &String| self.inputs.get(name).map(|it| it.read(data)).transpose();
        let (fed, plan) = (model.inputs.iter().map(read).collect::<Result<Vec<_>>>()?, partition.plan());
        let (given, rows_at_once) = match &self.loss {
            Loss::Weighted(slope) => (Vec::from_iter(slope), 0),
            Loss::Tokens { targets, weights, rows_at_once } => (vec![targets, weights], *rows_at_once),
        };
        let Settings { kept_bytes, composes_attention } = self.settings;
        let settings =
            [self.wants_gradients.into(), kept_bytes as i64, composes_attention.into(), rows_at_once];
        let parts = self.sources.iter().flat_map(|it| &it.parts);
        let sizes = parts.flat_map(|it| it.1.iter().copied().chain([-1]));
        let mut operands = vec![Tensor::vector(DType::I64, settings.into_iter().chain(sizes)).into()];
        for source in &self.sources {
            operands.extend([&source.array].into_iter().chain(&source.factors).cloned().map(Value::from));
        }
        for (tensor, &slot) in fed.iter().zip(&plan.inputs) {
            match tensor {
                Some(it) if plan.slots[slot].on_host => operands.push(it.clone().into()),
                Some(it) => operands.push(Array::upload(it)?.into()),
                None => {}
            }
        }
        for sent in given {
            operands.push(Array::upload(&sent.read(data)?)?.into());
        }
        let dtypes = plan.inputs.iter().map(|&slot| plan.slots[slot].dtype);
        let dtypes = model.inputs.iter().zip(dtypes).filter_map(|it| Some((it.0, it.1?))).collect();
        let compute =
            || partition.compute_whole(&fed, &operands, &|caller, it| self.build(caller, it, &dtypes));
        partition.admitted(|| mlx::run(partition.settings().device, compute))
    }

    /// The operands are in the order that `compute` gave them.
    fn build(
        &self,
        caller: &Caller,
        operands: Vec<Value>,
        dtypes: &HashMap<&String, DType>,
    ) -> Result<Vec<Array>> {
        let (model, mut operands) = (&self.model.0, operands.into_iter().skip(1));
        let mut next = || operands.next().expect("an operand for each use").to_array();
        let packed =
            self.sources.iter().map(|it| Packed::new(it, &mut next, dtypes)).collect::<Result<Vec<_>>>()?;
        let parts = || packed.iter().flat_map(|it| &it.parts);
        let names = self.sources.iter().flat_map(|it| &it.parts).map(|it| &it.0);
        let mut values: HashMap<_, _> = names.zip(parts().cloned().map(Value::from)).collect();
        values.extend(model.inputs.iter().filter(|it| self.inputs.contains_key(*it)).zip(&mut operands));
        let given = operands.map(|it| it.to_array()).collect::<Result<Vec<_>>>()?;
        let pick = |names: &[String]| -> Result<Vec<Value>> {
            let missing = |name| Error::Internal(format!("the input \"{name}\" was not given"));
            names.iter().map(|name| values.get(name).cloned().ok_or_else(|| missing(name))).collect()
        };

        // Without gradients too, so that the loss is computed in the same way.
        let recording = Recording::new(parts().filter(|_| self.wants_gradients), self.settings);
        let recording = self.wants_gradients.then_some(&recording);
        let result = caller.call(0, pick(&model.inputs)?)?;
        let (value, slope) = match (&self.loss, &given[..]) {
            (&Loss::Tokens { rows_at_once, .. }, [targets, weights]) => {
                let head = |rows: &Array| match &model.head_inputs {
                    Some(names) => caller.call(1, [vec![rows.clone().into()], pick(names)?].concat()),
                    None => Ok(rows.clone()),
                };
                Tokens { targets, weights, rows_at_once }.cross_entropy(&result, &head, recording)?
            }
            (_, [slope]) => {
                shape::expect(slope.shape(), result.shape(), "the slope")?;
                (result.clone(), Some(slope.clone()))
            }
            _ => {
                ensure!(
                    result.size() == 1,
                    "the loss has shape {:?}, expected a scalar or a slope for it",
                    result.shape()
                );
                (result.clone(), Some(Array::full(result.shape(), 1, result.dtype())?))
            }
        };
        let mut results = vec![value];
        if let Some((recording, slope)) = recording.zip(slope) {
            recording.go_back(&result, &slope, 0)?;
            for source in &packed {
                results.push(source.gradient(recording)?);
                caller.watch(&results[results.len() - 1])?;
            }
        }
        Ok(results)
    }
}

/// A source in the graph that is being built.
struct Packed {
    parts: Vec<Array>,
    factors: Option<Array>,
    dtype: DType,
}

impl Packed {
    fn new(
        source: &Source,
        next: &mut dyn FnMut() -> Result<Array>,
        dtypes: &HashMap<&String, DType>,
    ) -> Result<Self> {
        let (array, factors) = (next()?.flatten()?, source.factors.as_ref().map(|_| next()).transpose()?);
        array.forget_origin();
        let all = factors.as_ref().map_or(Ok(array.clone()), |it| array.mul(it))?;
        let (mut start, mut typed) = (0, HashMap::from([(all.dtype(), all.clone())]));
        let part = |(name, dims): &(String, Vec<i64>)| {
            let (size, dtype) = (shape::size(dims)?, dtypes[name]);
            start += size;
            let part = typed.entry(dtype).or_insert(all.cast(dtype)?).narrow(0, start - size, size)?;
            part.forget_origin();
            part.reshape(dims)
        };
        Ok(Self { parts: source.parts.iter().map(part).collect::<Result<_>>()?, factors, dtype: all.dtype() })
    }

    fn gradient(&self, recording: &Recording) -> Result<Array> {
        let first = self.parts[0].dtype();
        let common = if self.parts.iter().all(|it| it.dtype() == first) { first } else { self.dtype };
        let slopes = self.parts.iter().map(|it| recording.take_slope(it)?.cast(common)?.flatten());
        let all = Array::concat(&slopes.collect::<Result<Vec<_>>>()?, 0)?.cast(self.dtype)?;
        self.factors.as_ref().map_or(Ok(all.clone()), |it| all.mul(it))
    }
}
