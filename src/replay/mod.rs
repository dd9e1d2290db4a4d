//! Decides how a graph is made: built step by step, or replayed from a tape with the same signature.

mod history;
pub mod signature;

pub use history::{History, Traced, Way};
