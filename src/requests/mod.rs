//! What the Python package asks of the library besides `Run`: it loads a private session, and calls its partition.

pub mod loading;
pub mod objects;
pub mod pulse;

use std::sync::Arc;

use serde::Deserialize;
use serde_json::json;

use self::loading::{Model, Wanted};
use self::objects::Named;
use crate::error::{Error, Result};
use crate::generate;
use crate::gradient::{AdamW, Differentiate};
use crate::ir::{DType, Tensor};
use crate::mlx::{self, Array, Device, Group};

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    BeginLoading(Wanted),
    EndLoading {},
    Hold {
        tensor: Sent,
    },
    /// Tells where the elements of a copy lie, and holds that.
    Show {
        model: Named<Model>,
        array: Named<Array>,
    },
    Add {
        model: Named<Model>,
        arrays: [Named<Array>; 2],
    },
    Release {
        id: u64,
    },
    /// Returns each rank's text, in order.
    Gather {
        text: String,
    },
    Pulse {
        descriptor: i32,
    },
    Generate(generate::Request),
    Differentiate(Differentiate),
    Adamw(AdamW),
}

/// A tensor among the bytes that come with a request.
#[derive(Deserialize)]
pub struct Sent {
    #[serde(deserialize_with = "objects::dtype")]
    dtype: DType,
    shape: Vec<i64>,
    start: usize,
    end: usize,
}

impl Sent {
    pub fn read(&self, data: &[u8]) -> Result<Tensor> {
        Tensor::new(self.dtype, self.shape.clone(), data[self.start..self.end].into())
    }
}

pub fn hold(arrays: impl IntoIterator<Item = Array>) -> Vec<u64> {
    arrays.into_iter().map(|it| objects::add(Arc::new(it))).collect()
}

fn device(model: &Named<Model>) -> Result<Device> {
    Ok(model.0.partition()?.settings().device)
}

/// `request` is JSON, and `data` has the elements of its tensors.
pub fn serve(request: &[u8], data: &[u8]) -> Result<serde_json::Value> {
    mlx::require_own_process()?;
    Ok(match serde_json::from_slice(request).map_err(|error| Error::Internal(error.to_string()))? {
        Request::BeginLoading(wanted) => json!(loading::begin(wanted)),
        Request::EndLoading {} => {
            let (traits, models) = loading::end();
            let describe = |model: Model| json!({ "inputs": model.inputs, "outputs": model.outputs, "id": objects::add(Arc::new(model)) });
            json!({ "traits": traits, "models": models.into_iter().map(describe).collect::<Vec<_>>() })
        }
        Request::Hold { tensor } => json!(objects::add(Arc::new(Array::upload(&tensor.read(data)?)?))),
        Request::Show { model, array } => {
            let copy = mlx::run(device(&model)?, || array.0.to_readable())?;
            let address = copy.exposed_address().map_or(0, |it| it.expose_provenance());
            json!({ "address": address, "dtype": copy.dtype() as i32, "shape": copy.shape(), "id": hold([copy.clone()])[0] })
        }
        Request::Add { model, arrays: [a, b] } => {
            let add = || a.0.add(&*b.0).and_then(|sum| mlx::evaluate([&sum]).map(|()| sum));
            json!(hold([mlx::run(device(&model)?, add)?])[0])
        }
        Request::Release { id } => json!(objects::remove(id)),
        Request::Gather { text } => json!(mlx::run(Device::Cpu, || {
            let group = Group::join()?;
            let texts: Vec<_> = group
                .gather(text.as_bytes())?
                .iter()
                .map(|it| String::from_utf8_lossy(it).into_owned())
                .collect();
            Ok(json!({ "rank": group.rank, "texts": texts }))
        })?),
        Request::Pulse { descriptor } => json!(pulse::start(descriptor)?),
        Request::Generate(request) => generate::serve(request, data)?,
        Request::Differentiate(request) => json!(hold(request.compute(data)?)),
        Request::Adamw(request) => {
            let (state, length) = request.apply()?;
            json!({ "state": hold(state), "length": length })
        }
    })
}
