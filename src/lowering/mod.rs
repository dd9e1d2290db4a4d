//! The contract between ops and the rest: an op reads a node and returns a [`Lowering`].
//!
//! The planner and the executor know ops only through the properties declared here.

mod cache;
mod check;
mod context;
mod direct;
mod reader;
mod sequence;
mod value;

pub use cache::{CallerCache, CallerCaches, Growth};
pub use check::{Bounds, Check, Checks, Judge};
pub use context::Context;
pub use direct::Direct;
pub use reader::{Body, HostIn, In, Parsed, Reader, Source, Usage};
pub use sequence::Sequence;
pub use value::Value;

use crate::error::Result;
use crate::ir::Tensor;
use crate::mlx::Array;

pub struct Lowering {
    pub action: Action,
    pub properties: Properties,
}

type Trace = dyn Fn(&mut Context) -> Result<Vec<Value>> + Send + Sync;
type Control = dyn Fn(&Context, &dyn Runner) -> Result<Vec<Value>> + Send + Sync;

pub enum Action {
    /// Adds to the lazy graph, on the MLX thread.
    Trace(Box<Trace>),
    /// Runs the node's bodies, on the caller's thread, between graphs.
    Control(Box<Control>),
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Properties {
    /// Returns host values when `Context::folds` allows it.
    pub folds: bool,
    /// Works position by position, so it can run in whatever layout its inputs have.
    pub elementwise: bool,
    /// Its result holds exactly the elements of its first operand.
    pub rearranges: bool,
    /// Calls `Context::read`, so it cannot be part of a compiled graph.
    pub reads_back: bool,
    /// Its result is much larger than its inputs, so it is not computed ahead even from constants.
    pub expands: bool,
    /// Enough work to pay for crossing to the device.
    pub heavy: bool,
    /// Its host operands change on each run of a decoder, so it is never compiled.
    pub varies: bool,
    /// It joins operands, as a decoder does to lengthen its cache.
    pub lengthens: bool,
    /// Its result is much smaller than its operand, so an input that only such steps read can stay on the host.
    pub condenses: bool,
    /// Its results are those of one of its bodies.
    pub forwards: bool,
}

/// What a control-flow op can ask of the executor.
pub trait Runner: Sync {
    /// Takes turns, each of which calls that body once, until one says that it was the last.
    fn repeat(&self, body: Body, turn: &mut (dyn FnMut() -> Result<bool> + Send)) -> Result<()>;
    /// The body's captures are added to `arguments`. Only with `will_read` may a result be read.
    fn call(&self, body: Body, arguments: Vec<Value>, will_read: bool) -> Result<Vec<Value>>;
    fn read(&self, value: &Value) -> Result<Tensor>;
    /// Builds arrays on the MLX thread and starts them.
    fn compute(&self, build: &(dyn Fn() -> Result<Vec<Array>> + Sync)) -> Result<Vec<Value>>;
}

macro_rules! property_setters {
    ($($name:ident),*) => {$(
        pub fn $name(mut self) -> Self {
            self.properties.$name = true;
            self
        }
    )*};
}

impl Lowering {
    /// For an op with one output.
    pub fn new<T: Into<Value>>(trace: impl Fn(&mut Context) -> Result<T> + Send + Sync + 'static) -> Self {
        Self::many(move |cx| Ok([trace(cx)?]))
    }

    /// Outputs that the node does not ask for may be returned too: being lazy, they cost no device work.
    pub fn many<T: IntoIterator<Item: Into<Value>>>(
        trace: impl Fn(&mut Context) -> Result<T> + Send + Sync + 'static,
    ) -> Self {
        let trace = move |cx: &mut Context| Ok(trace(cx)?.into_iter().map(Into::into).collect());
        Self { action: Action::Trace(Box::new(trace)), properties: Properties::default() }
    }

    pub fn control(
        run: impl Fn(&Context, &dyn Runner) -> Result<Vec<Value>> + Send + Sync + 'static,
    ) -> Self {
        Self { action: Action::Control(Box::new(run)), properties: Properties::default() }.heavy()
    }

    property_setters!(
        folds,
        elementwise,
        rearranges,
        reads_back,
        expands,
        heavy,
        varies,
        lengthens,
        condenses,
        forwards
    );
}
