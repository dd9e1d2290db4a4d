//! Graphs recorded for replay. `tape.cpp` holds them.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::call::{ArrayList, check};
use super::compile::Compiled;
use super::{Array, device};
use crate::error::Result;

unsafe extern "C" {
    fn ort_mlx_make_placeholders(arrays: *mut c_void) -> c_int;
    fn ort_mlx_tape_record(
        tape: *mut *mut c_void,
        bytes: *mut usize,
        placeholders: *const c_void,
        outputs: *const c_void,
        allowance: usize,
    ) -> c_int;
    fn ort_mlx_tape_replay(tape: *const c_void, arrays: *mut c_void) -> c_int;
    fn ort_mlx_tape_graph_bytes(tape: *const c_void) -> usize;
    fn ort_mlx_tape_free(tape: *mut c_void);
}

/// The bytes that a group of tapes holds in constants computed from shapes, such as masks.
#[derive(Default)]
pub struct Precomputed(AtomicUsize);

impl Precomputed {
    /// Past this, a new tape computes such constants on each run.
    const LIMIT: usize = 16 << 20;

    pub fn bytes(&self) -> usize {
        self.0.load(Relaxed)
    }
}

static ALL_GRAPH_BYTES: AtomicUsize = AtomicUsize::new(0);

/// What all tapes take of the host's memory, which MLX does not count.
pub fn graph_memory() -> usize {
    ALL_GRAPH_BYTES.load(Relaxed)
}

type Trace<'a> = dyn FnMut(Vec<Array>) -> Result<Vec<Array>> + 'a;

pub struct Tape {
    raw: *mut c_void,
    inputs: usize,
    /// Of its constants.
    bytes: usize,
    graph_bytes: usize,
    group: Arc<Precomputed>,
}

// SAFETY: it is never changed, and replaying needs the selected device, which only the MLX thread has.
unsafe impl Send for Tape {}

impl Tape {
    /// Gets the graph from `trace`, which must not evaluate anything, for inputs like these.
    pub fn record(like: &[Array], group: &Arc<Precomputed>, trace: &mut Trace) -> Result<Self> {
        Self::of(like, group, |placeholders| Ok(ArrayList::new(&trace(placeholders.to_vec()?)?)))
    }

    /// As `record`, after MLX has simplified the graph.
    pub fn compile(like: &[Array], fuse: bool, group: &Arc<Precomputed>, trace: &mut Trace) -> Result<Self> {
        let compiled = Compiled::new();
        Self::of(like, group, |placeholders| compiled.call(placeholders, fuse, trace))
    }

    /// Records the graph as `build` makes it from placeholders.
    pub(super) fn of(
        like: &[Array],
        group: &Arc<Precomputed>,
        build: impl FnOnce(&ArrayList) -> Result<ArrayList>,
    ) -> Result<Self> {
        let placeholders = ArrayList::new(like);
        // SAFETY: the list is live, and ours alone.
        check(unsafe { ort_mlx_make_placeholders(placeholders.context()?) })?;
        let outputs = build(&placeholders)?;
        let (mut raw, mut bytes) = (std::ptr::null_mut(), 0);
        let allowance = Precomputed::LIMIT.saturating_sub(group.bytes());
        // SAFETY: both lists are live, and the out-parameters outlive the call.
        check(unsafe {
            ort_mlx_tape_record(&mut raw, &mut bytes, placeholders.context()?, outputs.context()?, allowance)
        })?;
        group.0.fetch_add(bytes, Relaxed);
        // SAFETY: the tape is live.
        let graph_bytes = unsafe { ort_mlx_tape_graph_bytes(raw) };
        ALL_GRAPH_BYTES.fetch_add(graph_bytes, Relaxed);
        Ok(Self { raw, inputs: like.len(), bytes, graph_bytes, group: group.clone() })
    }

    pub fn graph_bytes(&self) -> usize {
        self.graph_bytes
    }

    /// Returns the lazy outputs. The inputs must have the shapes and types that it was recorded for.
    pub fn replay(&self, inputs: &[Array]) -> Result<Vec<Array>> {
        device::selected()?;
        assert_eq!(inputs.len(), self.inputs);
        let arrays = ArrayList::new(inputs);
        // SAFETY: the tape is live, and the list is ours alone and as long as the tape expects.
        check(unsafe { ort_mlx_tape_replay(self.raw, arrays.context()?) })?;
        arrays.to_vec()
    }
}

impl Drop for Tape {
    fn drop(&mut self) {
        self.group.0.fetch_sub(self.bytes, Relaxed);
        ALL_GRAPH_BYTES.fetch_sub(self.graph_bytes, Relaxed);
        // SAFETY: this is its only owner, and all its arrays are evaluated or never will be.
        unsafe { ort_mlx_tape_free(self.raw) };
    }
}
