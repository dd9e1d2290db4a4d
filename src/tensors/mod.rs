//! ONNX Runtime's `Run` as a user of the lazy call: takes the caller's tensors in, and writes the results out.

mod caches;
pub mod held;
mod mirrors;
mod outputs;

use std::sync::{Arc, Mutex};

pub use outputs::{Buffers, Output};

use self::caches::{Fed, Update};
use self::held::Holdings;
use self::mirrors::Mirrors;
use crate::error::{Error, Result};
use crate::exec::{Call, Ending, MayGoOn, Partition, Precautions, Survey, make_readable};
use crate::ir::TensorView;
use crate::log::Level;
use crate::lowering::{CallerCache, Value};
use crate::memory::{Cache, lock};
use crate::mlx::{self, Array, Lender, Loan};
use crate::options::KvCache;
use crate::report;

/// The memory of one run's inputs and outputs.
pub trait Caller {
    fn inputs(&self) -> Result<Vec<TensorView<'_>>>;
    /// It may be asked for again.
    fn output(&mut self, wanted: &Output) -> Result<Buffers<'_>>;
}

/// A partition, and what is kept of its callers' tensors from one run to the next.
pub struct Boundary {
    partition: Arc<Partition>,
    /// `None` if there are caches: a mirror can be a view of an input, and outlives the run.
    lender: Option<Lender>,
    kv_cache: KvCache,
    mirrors: Mirrors,
    holdings: Holdings,
}

impl Boundary {
    pub fn new(partition: Arc<Partition>, kv_cache: KvCache) -> Result<Arc<Self>> {
        let caches = partition.plan().slots.iter().filter(|it| it.present.is_some()).count();
        let lender = (caches == 0).then(|| Lender::of(partition.settings().device)).transpose()?;
        let boundary = Arc::new(Self {
            lender,
            kv_cache,
            mirrors: Mirrors::new(caches),
            holdings: Holdings::default(),
            partition,
        });
        boundary.partition.settings().account.add_cache(Arc::<Self>::downgrade(&boundary));
        Ok(boundary)
    }

    pub fn run(&self, caller: &mut dyn Caller, may_go_on: MayGoOn) -> Result<()> {
        self.partition.admitted(|| self.run_with(Precautions::default(), caller, may_go_on))
    }

    pub fn partition(&self) -> &Partition {
        &self.partition
    }

    /// Builds the call's graph and drops it, computing only what later shapes depend on. A loop is left once
    /// the survey so far is `enough`.
    pub fn survey(
        &self,
        caller: &dyn Caller,
        may_go_on: MayGoOn,
        enough: &(dyn Fn(Survey) -> bool + Sync),
    ) -> Result<Survey> {
        let (fed, survey) = (Fed::new(caller.inputs()?, None), Mutex::<Survey>::default());
        lock(&survey).input_bytes = fed.inputs.iter().map(|it| it.bytes().len() as i64).sum();
        let go_on = || if enough(*lock(&survey)) { Err(Error::Surveyed) } else { may_go_on() };
        self.partition.admitted(|| {
            let (inputs, _loans) = self.take_in(&fed.inputs)?;
            match Call::surveying(&self.partition, &survey, &go_on).make(inputs, &fed, Ending::Lazy) {
                Ok((outputs, _)) => {
                    lock(&survey).output_bytes =
                        outputs.iter().map(|it| it.device_bytes() as i64).sum::<i64>();
                    // A loop's last turns may still be reading the inputs.
                    mlx::run(self.partition.settings().device, mlx::wait_for_device)
                }
                Err(error) if matches!(error.cause(), Error::Surveyed) => Ok(()),
                Err(error) => Err(error),
            }
        })?;
        Ok(*lock(&survey))
    }

    fn run_with(&self, precautions: Precautions, caller: &mut dyn Caller, may_go_on: MayGoOn) -> Result<()> {
        let (call, log) =
            (Call::new(&self.partition, precautions, may_go_on), &self.partition.settings().log);
        let Err(error) = self.attempt(&call, caller) else { return Ok(()) };
        let Some(remedy) = call.remedy(&error) else { return Err(error) };
        if matches!(error, Error::Overflow) {
            log.write(Level::Info, "float16 overflowed or met NaN, so the run is repeated in float32");
            report::add(|| serde_json::json!({ "event": "overflow" }));
            return self.run_with(remedy, caller, may_go_on);
        }
        self.run_with(remedy, caller, may_go_on)?;
        log.write(Level::Warning, &format!("a compiled graph failed, so it runs uncompiled: {error}"));
        call.give_up_tapes()
    }

    /// Writes nothing to the caller's memory unless all of it was computed.
    fn attempt(&self, call: &Call, caller: &mut dyn Caller) -> Result<()> {
        let trusted = (self.kv_cache == KvCache::Device).then_some(&self.mirrors);
        let (mut outputs, mut updates) = self.compute(call, caller, trusted)?;
        if self.trusted_a_separate_buffer(caller, &updates)? {
            (outputs, updates) = self.compute(call, caller, None)?;
        }
        self.deliver_caches(caller, updates)?;
        self.deliver(caller, outputs)
    }

    /// The results do not borrow from the caller's tensors.
    fn compute(
        &self,
        call: &Call,
        caller: &dyn Caller,
        mirrors: Option<&Mirrors>,
    ) -> Result<(Vec<Value>, Vec<Update>)> {
        let fed = Fed::new(caller.inputs()?, mirrors);
        let (inputs, loans) = self.take_in(&fed.inputs)?;
        let (outputs, _) = call.make(inputs, &fed, Ending::Finished)?;
        Ok((self.detached(outputs, &loans)?, fed.take_updates()))
    }

    /// A value for each input, and the loans of those that are read where they lie.
    fn take_in<'a>(&self, tensors: &'a [TensorView]) -> Result<(Vec<Value>, Vec<Loan<'a>>)> {
        let plan = self.partition.plan();
        let (mut values, mut loans) = (Vec::new(), Vec::new());
        for (input, (tensor, &slot)) in tensors.iter().zip(&plan.inputs).enumerate() {
            let info = &plan.slots[slot];
            values.push(if info.present.is_some() {
                let (dtype, shape) = (tensor.dtype(), tensor.shape().to_vec());
                Value::Caller(CallerCache { input, dtype, shape, makes_room: false }.into())
            } else if info.on_host {
                tensor.to_shared().into()
            } else if let Some(loan) = self.borrow(tensor)? {
                let value = loan.array.clone().into();
                loans.push(loan);
                value
            } else {
                count_copy(tensor.bytes().len());
                Array::upload(tensor)?.into()
            });
        }
        Ok((values, loans))
    }

    fn borrow<'a>(&self, tensor: &'a TensorView) -> Result<Option<Loan<'a>>> {
        let Some(lender) = self.lender else { return Ok(None) };
        match held::borrow(tensor) {
            None if lender.suits(tensor) => lender.lend(tensor).map(Some),
            found => Ok(found),
        }
    }

    /// The values, readable, and outside the inputs' memory, which the caller may have bound to an output too.
    fn detached(&self, mut values: Vec<Value>, loans: &[Loan]) -> Result<Vec<Value>> {
        make_readable(&mut values, self.partition.settings().device)?;
        for value in &mut values {
            if let Value::Device(array) = value
                && let Some(view) = array.view().filter(|view| loans.iter().any(|loan| loan.backs(view)))
            {
                count_copy(view.bytes().len());
                *value = view.to_shared().into();
            }
        }
        Ok(values)
    }
}

/// Of a tensor that crosses the boundary, caches aside.
fn count_copy(bytes: usize) {
    if report::read(|it| it.counts) {
        report::add(|| serde_json::json!({ "event": "copy", "bytes": bytes }));
    }
}

impl Cache for Boundary {
    fn bytes(&self) -> usize {
        self.mirrors.bytes() + self.holdings.bytes()
    }

    fn give_back(&self) {
        self.mirrors.clear();
    }
}
