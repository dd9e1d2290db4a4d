//! A loaded partition: its program, and its part in the process's memory budget.

use std::sync::Arc;

use super::load::Loader;
use super::mirrors::Mirrors;
use super::steady::SteadyInputs;
use super::{Caller, MayGoOn, Program, Settings};
use crate::error::Result;
use crate::ir::WeightSource;
use crate::memory::{Shelf, Tenant};
use crate::mlx;
use crate::plan::Plan;

/// It can be run from any number of threads at once.
pub struct Partition {
    pub(super) program: Program,
    /// The constants of the program and of all its bodies.
    pub(super) shelf: Shelf,
    pub(super) mirrors: Mirrors,
    /// Only a decoder has them.
    pub(super) steady: Option<SteadyInputs>,
}

impl Partition {
    pub fn load(plan: Plan, settings: &Settings, weights: &dyn WeightSource) -> Result<Arc<Self>> {
        let mirrors = Mirrors::new(plan.slots.iter().filter(|slot| slot.present.is_some()).count());
        let loader = Loader::new(settings, weights)?;
        let (stored_bytes, (program, constants)) = (loader.stored_bytes, loader.load_all(plan)?);
        let shelf = mlx::run(settings.device, || Ok(Shelf::new(constants, settings.device)))?;
        let steady = program.is_decoder().then(SteadyInputs::default);
        let partition = Arc::new(Self { program, shelf, mirrors, steady });
        settings.account.add(Arc::<Self>::downgrade(&partition));
        mlx::release_spare_memory()?;
        // Laying weights out can make them larger than they were stored.
        settings.account.make_room_for_weights(0, stored_bytes)?;
        Ok(partition)
    }

    pub fn run(&self, caller: &mut dyn Caller, may_go_on: MayGoOn) -> Result<()> {
        let account = &self.program.settings.account;
        let running = account.admit(&self.shelf)?;
        let result = self.run_admitted(caller, may_go_on);
        drop(running);
        result.and(account.settle())
    }
}

impl Tenant for Partition {
    fn shelf(&self) -> &Shelf {
        &self.shelf
    }

    fn cache_bytes(&self) -> usize {
        let steady = self.steady.as_ref().map_or(0, SteadyInputs::bytes);
        self.mirrors.bytes() + steady + self.program.settings.precomputed.bytes()
    }

    fn drop_caches(&self) {
        self.mirrors.clear();
        self.steady.iter().for_each(SteadyInputs::clear);
    }

    fn drop_compiled_graphs(&self) -> Result<()> {
        mlx::run(self.program.settings.device, || {
            self.program.drop_compiled_graphs();
            Ok(())
        })
    }
}

impl Program {
    fn is_decoder(&self) -> bool {
        self.plan.stages.iter().any(|stage| stage.stretches[0].in_decoder)
            || self.bodies.iter().flatten().any(Self::is_decoder)
    }

    fn drop_compiled_graphs(&self) {
        self.histories.iter().flatten().flatten().for_each(|history| history.clear());
        self.bodies.iter().flatten().for_each(Self::drop_compiled_graphs);
    }
}
