//! A decline is routine and leaves a node to ONNX Runtime; an error fails the call.

use std::panic::{AssertUnwindSafe, catch_unwind};

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// The model, an input or an option is at fault.
    #[error("{0}")]
    Invalid(String),
    #[error("MLX: {0}")]
    Mlx(String),
    #[error("ONNX Runtime: {0}")]
    Ort(String),
    #[error("internal error in ort-mlx, please report it: {0}")]
    Internal(String),
    /// Not for users: the run is repeated with its provisional steps in float32.
    #[error("a float16 value overflowed")]
    Overflow,
    /// Not for users: a survey has seen enough of a loop, or of a model.
    #[error("the survey has ended")]
    Surveyed,
    /// In the CPU provider's words, which callers look for.
    #[error("Exiting due to terminate flag being set to true.")]
    Terminated,
    #[error("{node}: {cause}")]
    AtNode { node: String, cause: Box<Error> },
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Without the nodes that it is said to be at.
    pub fn cause(&self) -> &Self {
        if let Self::AtNode { cause, .. } = self { cause.cause() } else { self }
    }

    pub fn at(self, node: &str) -> Self {
        match self {
            Self::Overflow => self,
            cause => Self::AtNode { node: node.into(), cause: Box::new(cause) },
        }
    }
}

/// Why a node is left to ONNX Runtime.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct Decline(pub String);

impl From<Error> for Decline {
    fn from(error: Error) -> Self {
        Self(error.to_string())
    }
}

/// Returns `Error::Invalid`, or the decline made from it.
macro_rules! bail {
    ($($message:tt)+) => { return Err($crate::error::Error::Invalid(format!($($message)+)).into()) };
}

macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            $crate::error::bail!($($message)+);
        }
    };
}

pub(crate) use {bail, ensure};

/// Runs `work`, turning a panic into an error.
pub fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        Err(Error::Internal(text.into()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error_with_its_text() {
        let result: Result<()> = catch_panic(|| panic!("size {}", 7));
        assert!(matches!(result, Err(Error::Internal(text)) if text == "size 7"));
    }
}
