//! A loaded partition: its program, and its part in the process's memory budget.

use std::sync::Arc;

use super::load::Loader;
use super::{Program, Settings};
use crate::error::Result;
use crate::ir::WeightSource;
use crate::memory::{Shelf, Tenant};
use crate::mlx;
use crate::plan::Plan;
use crate::replay::History;

/// It can be called from any number of threads at once.
pub struct Partition {
    /// Its parts share constants. Only a model that is trained has more than one.
    pub(super) programs: Vec<Program>,
    /// Of the graphs that calls are part of, for each value of `Precautions::keeps_range`.
    pub(super) whole: [History; 2],
    /// The constants of the programs and of all their bodies.
    pub(super) shelf: Shelf,
}

impl Partition {
    pub fn load(
        plans: impl IntoIterator<Item = Plan>,
        settings: &Settings,
        weights: &dyn WeightSource,
    ) -> Result<Arc<Self>> {
        let loader = Loader::new(settings, weights)?;
        let (stored_bytes, (programs, constants)) = (loader.stored_bytes, loader.load_all(plans)?);
        let shelf = mlx::run(settings.device, || Ok(Shelf::new(constants, settings.device)))?;
        let partition = Arc::new(Self { programs, whole: [(); 2].map(|()| History::new(0)), shelf });
        settings.account.add(Arc::<Self>::downgrade(&partition));
        mlx::release_spare_memory()?;
        // Laying weights out can make them larger than they were stored.
        settings.account.make_room_for_weights(0, stored_bytes)?;
        Ok(partition)
    }

    pub fn plan(&self) -> &Plan {
        &self.programs[0].plan
    }

    pub fn settings(&self) -> &Settings {
        &self.programs[0].settings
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
        mlx::run(self.settings().device, || {
            self.programs.iter().for_each(Program::drop_compiled_graphs);
            self.whole.iter().for_each(History::clear);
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
