//! Lets a graph read the caller's memory where it lies. Only Metal can, so a debug build has a stand-in on the CPU.

use std::ffi::c_void;

use super::call::{int, ints, mlx_dtype};
use super::device::{self, Backend, Device};
use super::{Array, guard, sys};
use crate::error::Result;
use crate::ir::TensorView;

/// How a device takes the host's memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lender {
    Copies,
    Metal,
    /// Lends every tensor, so that small tests meet what large inputs do on a Mac.
    #[cfg(debug_assertions)]
    StandIn,
}

/// An array that lies in someone else's memory. MLX never writes to memory that it does not own.
pub struct Loan<'a> {
    pub array: Array,
    bytes: &'a [u8],
}

impl<'a> Loan<'a> {
    /// For an array whose buffer the caller holds, if the tensor is that array.
    pub fn of(array: Array, tensor: &'a TensorView) -> Option<Self> {
        let is_same = array.exposed_address().is_some_and(|it| it.cast_const() == tensor.bytes().as_ptr())
            && (array.dtype(), array.shape()) == (tensor.dtype(), tensor.shape());
        is_same.then(|| Self { array, bytes: tensor.bytes() })
    }

    /// Whether these elements lie in the borrowed memory, and so must be copied before the loan ends.
    pub fn backs(&self, view: &TensorView) -> bool {
        self.bytes.as_ptr_range().contains(&view.bytes().as_ptr())
    }
}

impl Lender {
    pub fn of(device: Device) -> Result<Self> {
        Ok(match super::run(device, device::selected_backend)? {
            Backend::Metal => Self::Metal,
            #[cfg(debug_assertions)]
            Backend::Cpu if stand_in::is_on() => Self::StandIn,
            _ => Self::Copies,
        })
    }

    /// Whether the device can read it in place, and gains by that.
    pub fn suits(self, tensor: &TensorView) -> bool {
        /// The size of Metal's pages.
        const PAGE: usize = 16 << 10;
        /// Below this a copy is cheaper than mapping pages for the GPU is likely to be.
        const LEAST: usize = 16 * PAGE;

        let bytes = tensor.bytes();
        match self {
            Self::Copies => false,
            Self::Metal => bytes.len() >= LEAST && bytes.as_ptr().addr().is_multiple_of(PAGE),
            #[cfg(debug_assertions)]
            Self::StandIn => !bytes.is_empty(),
        }
    }

    /// For a tensor that `suits`. If Metal refuses its memory after all, MLX copies it.
    pub fn lend<'a>(self, tensor: &'a TensorView) -> Result<Loan<'a>> {
        extern "C" fn not_ours_to_free(_: *mut c_void) {}

        guard::shape(tensor.shape())?;
        let (bytes, dims, rank) = (tensor.bytes(), ints(tensor.shape())?, int(tensor.shape().len())?);
        let (data, dtype) = (bytes.as_ptr().cast_mut().cast(), mlx_dtype(tensor.dtype()));
        // SAFETY: there are as many bytes as the shape needs, and the handle is new.
        let array = unsafe {
            let raw =
                sys::mlx_array_new_data_managed(data, dims.as_ptr(), rank, dtype, Some(not_ours_to_free));
            #[cfg(debug_assertions)]
            if self == Self::StandIn {
                stand_in::ort_mlx_lend_on_cpu(raw.ctx, data, stand_in::begin_loan());
            }
            Array::adopt(raw)
        };
        Ok(Loan { array: array?, bytes })
    }
}

#[cfg(debug_assertions)]
mod stand_in {
    use std::ffi::c_void;
    use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

    unsafe extern "C" {
        pub fn ort_mlx_lend_on_cpu(array: *mut c_void, data: *mut c_void, end: extern "C" fn());
    }

    static IS_ON: AtomicBool = AtomicBool::new(false);
    static BEGUN: AtomicUsize = AtomicUsize::new(0);
    static ENDED: AtomicUsize = AtomicUsize::new(0);

    pub fn is_on() -> bool {
        IS_ON.load(SeqCst)
    }

    /// Returns what MLX is to call once it no longer refers to the memory.
    pub fn begin_loan() -> extern "C" fn() {
        extern "C" fn end() {
            ENDED.fetch_add(1, SeqCst);
        }
        BEGUN.fetch_add(1, SeqCst);
        end
    }

    /// For the sessions that are created from now on.
    #[unsafe(no_mangle)]
    extern "C" fn ort_mlx_lend_inputs() {
        IS_ON.store(true, SeqCst);
    }

    #[unsafe(no_mangle)]
    extern "C" fn ort_mlx_count_loans(ended: bool) -> usize {
        if ended { &ENDED } else { &BEGUN }.load(SeqCst)
    }
}
