//! A loaded partition: its program, and its part in the process's memory budget.

use std::sync::Arc;

use super::load::Loader;
use super::{Program, Settings};
use crate::error::Result;
use crate::ir::WeightSource;
use crate::memory::{Shelf, Tenant};
use crate::mlx;
use crate::plan::Plan;

/// It can be called from any number of threads at once.
pub struct Partition {
    pub(super) program: Program,
    /// The constants of the program and of all its bodies.
    pub(super) shelf: Shelf,
}

impl Partition {
    pub fn load(plan: Plan, settings: &Settings, weights: &dyn WeightSource) -> Result<Arc<Self>> {
        let loader = Loader::new(settings, weights)?;
        let (stored_bytes, (program, constants)) = (loader.stored_bytes, loader.load_all(plan)?);
        let shelf = mlx::run(settings.device, || Ok(Shelf::new(constants, settings.device)))?;
        let partition = Arc::new(Self { program, shelf });
        settings.account.add(Arc::<Self>::downgrade(&partition));
        mlx::release_spare_memory()?;
        // Laying weights out can make them larger than they were stored.
        settings.account.make_room_for_weights(0, stored_bytes)?;
        Ok(partition)
    }

    pub fn plan(&self) -> &Plan {
        &self.program.plan
    }

    pub fn settings(&self) -> &Settings {
        &self.program.settings
    }

    /// Does `work`, which makes calls, with the weights in memory.
    pub fn admitted<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let account = &self.settings().account;
        let running = account.admit(&self.shelf)?;
        let result = work();
        drop(running);
        let settled = account.settle();
        result.and_then(|it| settled.map(|()| it))
    }
}

impl Tenant for Partition {
    fn shelf(&self) -> &Shelf {
        &self.shelf
    }

    fn precomputed_bytes(&self) -> usize {
        self.settings().precomputed.bytes()
    }

    fn drop_compiled_graphs(&self) -> Result<()> {
        mlx::run(self.program.settings.device, || {
            self.program.drop_compiled_graphs();
            Ok(())
        })
    }
}

impl Program {
    fn drop_compiled_graphs(&self) {
        self.histories.iter().flatten().flatten().for_each(|history| history.clear());
        self.bodies.iter().flatten().for_each(Self::drop_compiled_graphs);
    }
}
