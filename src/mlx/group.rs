//! The ranks of MLX's distributed layer, and messages between them.
//!
//! Every rank must make the same exchanges in the same order. They run on MLX's CPU stream, also on a Mac.

use std::cell::Cell;

use super::call::{build, check, int};
use super::device::{self, Device};
use super::{Array, sys};
use crate::error::{Result, bail, ensure};
use crate::ir::{DType, Tensor};

/// Each rank's part of a gathering's first sum: a length, and the start of the message.
const SLOT: usize = 128;
const LENGTH: usize = size_of::<u64>();

/// Only for the MLX thread. Its handle is never freed.
#[derive(Clone, Copy)]
pub struct Group {
    raw: sys::mlx_distributed_group,
    pub rank: usize,
    pub ranks: usize,
}

thread_local! {
    static JOINED: Cell<Option<Group>> = const { Cell::new(None) };
}

impl Group {
    /// The first call waits for the other ranks, which MLX finds through the variables that its launcher sets.
    pub fn join() -> Result<Self> {
        if let Some(group) = JOINED.get() {
            return Ok(group);
        }
        let is_set = |name| std::env::var_os(name).is_some_and(|it| !it.is_empty());
        let backend = match ["MLX_RANK", "MLX_JACCL_COORDINATOR", "MLX_HOSTFILE"].map(is_set) {
            [true, true, _] => c"jaccl",
            [true, _, true] => c"ring",
            _ => bail!("this process is no rank, expected a program that mlx.launch started"),
        };
        let mut raw = sys::mlx_distributed_group::default();
        // SAFETY: mlx-c fills the unset handle, which is only asked about if that worked.
        let group = unsafe {
            check(sys::mlx_distributed_init(&mut raw, true, backend.as_ptr()))?;
            let (rank, ranks) = (sys::mlx_distributed_group_rank(raw), sys::mlx_distributed_group_size(raw));
            Self { raw, rank: rank as usize, ranks: ranks as usize }
        };
        JOINED.set(Some(group));
        Ok(group)
    }

    pub fn sum(self, x: &Array) -> Result<Array> {
        build!(on device::target(Device::Cpu)?.stream, &[x], mlx_distributed_all_sum(x.raw(), self.raw))
    }

    /// Returns every rank's message, once all have given theirs.
    pub fn gather(self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        let own = [&(message.len() as u64).to_le_bytes(), message].concat();
        let starts = self.side_by_side(&own[..own.len().min(SLOT)], &vec![SLOT; self.ranks])?;
        let length = |start: &Vec<u8>| LENGTH + u64::from_le_bytes(start.as_chunks().0[0]) as usize;
        let lengths: Vec<_> = starts.iter().map(length).collect();
        let whole =
            if lengths.iter().all(|&it| it <= SLOT) { starts } else { self.side_by_side(&own, &lengths)? };
        Ok(whole.iter().zip(lengths).map(|(it, length)| it[LENGTH..length].into()).collect())
    }

    /// Each rank fills its own part of a sum, and leaves zeros elsewhere.
    fn side_by_side(self, own: &[u8], lengths: &[usize]) -> Result<Vec<Vec<u8>>> {
        ensure!(lengths.iter().all(|&it| it < 1 << 30), "the ranks are out of step");
        let start = |rank: usize| lengths[..rank].iter().sum::<usize>();
        let mut all = vec![0; start(self.ranks)];
        all[start(self.rank)..][..own.len()].copy_from_slice(own);
        let summed = readable(self.sum(&bytes(&all)?)?)?;
        Ok((0..self.ranks).map(|rank| summed[start(rank)..][..lengths[rank]].into()).collect())
    }

    /// To the next rank, which must `receive`.
    pub fn send(self, message: &[u8]) -> Result<()> {
        let (stream, to) = (device::target(Device::Cpu)?.stream, int(self.rank + 1)?);
        for part in [&(message.len() as u64).to_le_bytes(), message] {
            let part = bytes(part)?;
            super::evaluate([&build!(on stream, &[], mlx_distributed_send(part.raw(), to, self.raw))?])?;
        }
        Ok(())
    }

    /// From the rank before.
    pub fn receive(self) -> Result<Vec<u8>> {
        let (stream, from) = (device::target(Device::Cpu)?.stream, int(self.rank - 1)?);
        let receive = |count: usize| {
            let count = int(count)?;
            readable(build!(on stream, &[], mlx_distributed_recv(&count, 1, sys::MLX_UINT8, from, self.raw))?)
        };
        receive(u64::from_le_bytes(receive(LENGTH)?.as_chunks().0[0]) as usize)
    }
}

fn bytes(bytes: &[u8]) -> Result<Array> {
    Array::upload(&Tensor::new(DType::U8, vec![bytes.len() as i64], bytes)?)
}

/// Without work for the GPU, which would wait for the other ranks too.
fn readable(packed: Array) -> Result<Vec<u8>> {
    super::evaluate([&packed])?;
    packed.expose()?;
    Ok(packed.exposed_bytes().expect("just exposed").into())
}
