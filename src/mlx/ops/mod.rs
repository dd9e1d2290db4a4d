//! Thin wrappers of MLX's operations, as methods of `Array`.

mod attention;
mod convolution;
mod convolution_gradient;
mod elementwise;
mod indexing;
mod layout;
mod norms;
mod products;
mod random;
mod reduction;
mod views;

pub use attention::Mask;
pub use convolution::Convolution;
pub use elementwise::Operand;
pub use indexing::Combine;
pub use products::{Chosen, QuantizedMatrix};
pub(super) use views::Origin;
