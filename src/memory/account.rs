//! What one session holds, and whether it can give it up.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use super::spill::Shelf;
use super::{CONTENDED, Step, TURN, budget, lock, make_room, reclaim, wiring};
use crate::error::Result;

/// A loaded partition.
pub trait Tenant: Send + Sync {
    fn shelf(&self) -> &Shelf;
    fn precomputed_bytes(&self) -> usize;
    /// They hold the weights too.
    fn drop_compiled_graphs(&self) -> Result<()>;
}

/// What a session keeps on the device for its next call.
pub trait Cache: Send + Sync {
    fn bytes(&self) -> usize;
    /// Drops what it can do without.
    fn give_back(&self);
}

/// In bytes.
pub struct Split {
    pub id: u64,
    pub model: String,
    pub weights: usize,
    pub cache: usize,
    pub working_peak: usize,
    pub spilled: usize,
}

pub struct Account {
    id: u64,
    model: String,
    tenants: Mutex<Vec<Weak<dyn Tenant>>>,
    caches: Mutex<Vec<Weak<dyn Cache>>>,
    /// Held while weights leave or come back, and while a run is admitted.
    gate: Mutex<()>,
    runs: AtomicUsize,
    last_used: AtomicU64,
    working_peak: AtomicUsize,
    /// The peak of the latest run, which the next one is expected to need.
    recent_peak: AtomicUsize,
}

/// Keeps a session's memory in place.
pub struct Running<'a>(&'a Account);

static ACCOUNTS: Mutex<Vec<Weak<Account>>> = Mutex::new(Vec::new());

pub(super) fn all() -> Vec<Arc<Account>> {
    lock(&ACCOUNTS).iter().filter_map(Weak::upgrade).collect()
}

fn tick(clock: &AtomicU64) -> u64 {
    clock.fetch_add(1, Relaxed) + 1
}

static USES: AtomicU64 = AtomicU64::new(0);

impl Account {
    pub fn open(model: String) -> Arc<Self> {
        static SESSIONS: AtomicU64 = AtomicU64::new(0);
        let account = Arc::new(Self {
            id: tick(&SESSIONS),
            model,
            tenants: Mutex::default(),
            caches: Mutex::default(),
            gate: Mutex::default(),
            runs: 0.into(),
            last_used: tick(&USES).into(),
            working_peak: 0.into(),
            recent_peak: 0.into(),
        });
        let mut accounts = lock(&ACCOUNTS);
        accounts.retain(|it| it.strong_count() > 0);
        accounts.push(Arc::downgrade(&account));
        account
    }

    pub fn add(&self, tenant: Weak<dyn Tenant>) {
        lock(&self.tenants).push(tenant);
        self.last_used.store(tick(&USES), Relaxed);
    }

    pub fn add_cache(&self, cache: Weak<dyn Cache>) {
        let mut caches = lock(&self.caches);
        caches.retain(|it| it.strong_count() > 0);
        caches.push(cache);
    }

    fn caches(&self) -> Vec<Arc<dyn Cache>> {
        lock(&self.caches).iter().filter_map(Weak::upgrade).collect()
    }

    fn tenants(&self) -> Vec<Arc<dyn Tenant>> {
        lock(&self.tenants).iter().filter_map(Weak::upgrade).collect()
    }

    pub(super) fn last_used(&self) -> u64 {
        self.last_used.load(Relaxed)
    }

    pub(super) fn working_peak(&self) -> usize {
        self.working_peak.load(Relaxed)
    }

    fn is_running(&self) -> bool {
        self.runs.load(Relaxed) > 0
    }

    /// Also counts a run that is being admitted.
    pub(super) fn is_busy(&self) -> bool {
        let _gate = lock(&self.gate);
        self.is_running()
    }

    pub(super) fn split(&self) -> Split {
        let tenants = self.tenants();
        let sum = |of: &dyn Fn(&dyn Tenant) -> usize| tenants.iter().map(|it| of(&**it)).sum();
        Split {
            id: self.id,
            model: self.model.clone(),
            weights: sum(&|it| it.shelf().resident_bytes()),
            cache: sum(&|it| it.precomputed_bytes())
                + self.caches().iter().map(|it| it.bytes()).sum::<usize>(),
            working_peak: self.working_peak(),
            spilled: sum(&|it| it.shelf().spilled_bytes()),
        }
    }

    /// Does nothing while the session runs.
    pub(super) fn give_back(&self, step: Step) -> Result<()> {
        let _gate = lock(&self.gate);
        if self.is_running() {
            return Ok(());
        }
        if step == Step::Caches {
            self.caches().iter().for_each(|cache| cache.give_back());
            return Ok(());
        }
        for tenant in self.tenants() {
            tenant.drop_compiled_graphs()?;
            if step == Step::Weights {
                tenant.shelf().spill()?;
            }
        }
        Ok(())
    }

    /// For loading. `stored` is the size of all the weights that the model has.
    pub fn make_room_for_weights(&self, bytes: usize, stored: usize) -> Result<()> {
        if !budget()?.has_room_for(bytes)? {
            let _turn = lock(&TURN);
            make_room(self, bytes, 0, &|| format!("a model with {stored} bytes of weights"))?;
        }
        budget()?.limit_spare_memory(bytes)
    }

    /// Brings the partition's weights back if they were put away.
    pub fn admit(&self, shelf: &Shelf) -> Result<Running<'_>> {
        let (budget, working) = (budget()?, self.recent_peak.load(Relaxed));
        let enter = || {
            self.runs.fetch_add(1, Relaxed);
            self.recent_peak.store(0, Relaxed);
            Running(self)
        };
        let at_once = {
            let _gate = lock(&self.gate);
            (shelf.spilled_bytes() == 0 && !CONTENDED.load(Relaxed) && budget.has_room_for(working)?)
                .then(enter)
        };
        let running = match at_once {
            Some(running) => running,
            // Only the holder of the turn can spill, so nothing leaves again before the run counts.
            None => {
                let _turn = lock(&TURN);
                match shelf.spilled_bytes() {
                    // Refusing weights that are in memory anyway would free nothing.
                    0 => drop(reclaim(Step::Weights, Some(self), || budget.has_room_for(working))?),
                    missing => make_room(self, missing, working, &|| {
                        format!("a model with {missing} bytes of weights to bring back")
                    })?,
                }
                let _gate = lock(&self.gate);
                shelf.restore()?;
                enter()
            }
        };
        wiring::before_run()?;
        budget.limit_spare_memory(working)?;
        Ok(running)
    }

    pub fn note_working_memory(&self, bytes: usize) {
        self.working_peak.fetch_max(bytes, Relaxed);
        self.recent_peak.fetch_max(bytes, Relaxed);
    }

    /// After a run, which may have left a larger cache or more spare buffers than there is room for.
    pub fn settle(&self) -> Result<()> {
        let budget = budget()?;
        if !budget.has_room_for(0)?
            && let Ok(_turn) = TURN.try_lock()
        {
            reclaim(Step::Weights, Some(self), || budget.has_room_for(0))?;
        }
        budget.limit_spare_memory(0)
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.last_used.store(tick(&USES), Relaxed);
        self.0.runs.fetch_sub(1, Relaxed);
    }
}
