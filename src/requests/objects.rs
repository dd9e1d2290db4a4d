//! What the Python package holds by number, and how requests name it.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::ir::DType;
use crate::memory::lock;
use crate::mlx::Array;

static OBJECTS: Mutex<BTreeMap<u64, Arc<dyn Any + Send + Sync>>> = Mutex::new(BTreeMap::new());

pub fn add(object: Arc<dyn Any + Send + Sync>) -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    let id = NEXT.fetch_add(1, Relaxed);
    lock(&OBJECTS).insert(id, object);
    id
}

pub fn remove(id: u64) {
    // Dropping it may wait for the device, so the table is unlocked first.
    let object = lock(&OBJECTS).remove(&id);
    drop(object);
}

/// An object in a request.
pub struct Named<T>(pub Arc<T>);

impl<'de, T: Any + Send + Sync> Deserialize<'de> for Named<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let id = u64::deserialize(from)?;
        let object = lock(&OBJECTS).get(&id).cloned().and_then(|it| it.downcast().ok());
        object.map(Self).ok_or_else(|| D::Error::custom(format!("there is no such object as {id}")))
    }
}

pub fn array<'de, D: Deserializer<'de>>(from: D) -> Result<Array, D::Error> {
    Named::<Array>::deserialize(from).map(|it| Array::clone(&it.0))
}

pub fn optional_array<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Array>, D::Error> {
    Ok(Option::<Named<Array>>::deserialize(from)?.map(|it| Array::clone(&it.0)))
}

/// By its number in ONNX.
pub fn dtype<'de, D: Deserializer<'de>>(from: D) -> Result<DType, D::Error> {
    let code = i64::deserialize(from)?;
    DType::from_onnx(code).ok_or_else(|| D::Error::custom(format!("type {code} is not supported")))
}
