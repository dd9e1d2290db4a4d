//! A sequence of values. A loop may add one on each turn, so a turn must not walk or copy them all.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::Value;
use crate::mlx::Array;

const BLOCK: usize = 128;

#[derive(Clone)]
pub struct Sequence {
    /// All but the last are full.
    blocks: Arc<[Arc<Block>]>,
}

struct Block {
    items: Vec<Value>,
    device_bytes: usize,
    is_started: AtomicBool,
}

fn block(items: &[Value]) -> Arc<Block> {
    let device_bytes = items.iter().map(Value::device_bytes).sum();
    Arc::new(Block { items: items.to_vec(), device_bytes, is_started: false.into() })
}

impl From<Vec<Value>> for Sequence {
    fn from(items: Vec<Value>) -> Self {
        Self { blocks: items.chunks(BLOCK).map(block).collect() }
    }
}

impl Sequence {
    pub fn len(&self) -> usize {
        self.blocks.last().map_or(0, |last| (self.blocks.len() - 1) * BLOCK + last.items.len())
    }

    pub fn at(&self, position: usize) -> &Value {
        &self.blocks[position / BLOCK].items[position % BLOCK]
    }

    pub fn iter(&self) -> impl Iterator<Item = &Value> {
        self.blocks.iter().flat_map(|block| &block.items)
    }

    /// With `added` in place of `removed` items from `position` on.
    pub fn spliced(&self, position: usize, removed: usize, added: Option<Value>) -> Self {
        let (kept, changed) = self.blocks.split_at(position / BLOCK);
        let mut items: Vec<_> = changed.iter().flat_map(|block| &block.items).cloned().collect();
        items.splice(position % BLOCK..position % BLOCK + removed, added);
        Self { blocks: kept.iter().cloned().chain(items.chunks(BLOCK).map(block)).collect() }
    }

    pub fn device_bytes(&self) -> usize {
        self.blocks.iter().map(|block| block.device_bytes).sum()
    }

    /// Those of its arrays that are still lazy. Only on the MLX thread.
    pub fn unstarted(&self) -> Vec<&Array> {
        let mut lazy = Vec::new();
        for block in self.blocks.iter().filter(|block| !block.is_started.load(Relaxed)) {
            let before = lazy.len();
            lazy.extend(block.items.iter().filter_map(|item| match item {
                Value::Device(array) | Value::ChannelsLast(array) => {
                    Some(array).filter(|it| !it.is_empty() && it.buffer_id() == 0)
                }
                _ => None,
            }));
            block.is_started.store(lazy.len() == before, Relaxed);
        }
        lazy
    }
}
